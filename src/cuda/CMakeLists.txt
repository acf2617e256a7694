target_sources(cattn_objects PRIVATE host/absent.c)
