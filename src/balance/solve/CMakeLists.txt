epflow_sources(copies.c decode.c matching.c split.c table.c)
