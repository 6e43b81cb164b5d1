"""What depends on the version of torch, of another library, or of the fxsplit that saved a file."""
