epflow_sources(copies.c decode.c split.c table.c)
