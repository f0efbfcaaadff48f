"""The folder that `gpuconv run` puts on PYTHONPATH. Anything in it hides modules of the same name."""
