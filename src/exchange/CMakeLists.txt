epflow_sources(arguments.c backward.c calls.c combine.c dispatch.c handle.c in_place.c
               overlaps.c prepare.c)

epflow_subfolders(.)
