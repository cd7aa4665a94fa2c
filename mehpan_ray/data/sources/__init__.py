"""Reading an extract's files and layouts into normalized rows."""
