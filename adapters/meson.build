# What `muster exec` loads into a job to watch its collectives. The Python package carries these too.
adapters = []
