"""The backends of this process. That of other machines is ``fxsplit.remote``."""
