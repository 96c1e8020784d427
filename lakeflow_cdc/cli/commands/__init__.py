"""The commands, with one module for each heading of `--help`. `shared` has the options that several take."""
