"""What is computed: Forms, their derivatives, and their serial form. No devices, and no code."""
