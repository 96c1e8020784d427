"""The keys of a MySQL source in the pipeline file, and the URL that `init` takes."""
