# The adapter for PyTorch. `muster exec` puts this folder on PYTHONPATH, where torch finds the entry
# point in the .dist-info. It is pure Python, so it goes with whichever Python the job has.
copy_command = [find_program('cp'), '@INPUT@', '@OUTPUT@']

subdir('_muster_torch')
subdir('muster_torch_adapter-1.dist-info')
