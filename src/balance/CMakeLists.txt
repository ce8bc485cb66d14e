epflow_subfolders(.)
