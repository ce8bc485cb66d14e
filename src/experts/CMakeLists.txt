epflow_sources(feed_forward.c)

epflow_subfolders(.)
