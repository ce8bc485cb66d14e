epflow_sources(arguments.c layer.c shape.c)

epflow_subfolders(.)
