"""`verify`: compares lake and source, also under live writes."""
