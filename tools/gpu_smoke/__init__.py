"""Tries teletensor on this machine's GPU, beside native PyTorch, within four minutes.

It needs a Python with torch and transformers. It installs the wheel that lies beside it into a
temporary folder, or with none takes the teletensor that is on the PATH. Each step is a process with
a time limit, and runs although an earlier one has failed. The report has each failure's log.
"""
