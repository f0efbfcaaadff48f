"""The code that has to know both back ends: stored tunings, and reports of what a target would run."""
