"""`verify`: compares the lake with the source, also under live writes.

`job` picks the routes, and `route` compares one. `source_side` reads the source, and `checksums` finds differences.
`in_flight` decides what can still be compared of the keys that were changing meanwhile.
`repair` is the request with which apply corrects them.
"""
