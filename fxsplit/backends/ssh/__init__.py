"""Devices on other machines, reached over ssh.

To the rest of fxsplit, such a device is one more place where tensors live and stages run:

    this machine                                            the host
    RemoteTensor, RemoteStage ─▶ Stream ─▶ Connection ═ssh═▶ Dask ─▶ Worker ─▶ cuda:0

Like a GPU's, its work is queued, and only reading a value waits for it.
"""
