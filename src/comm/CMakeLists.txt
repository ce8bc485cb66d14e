epflow_sources(bootstrap.c loader.c host_memory.c peer_memory.c segment.c socket.c
               rendezvous.c system.c)

# Each folder with a list of its own is a plug-in.
epflow_subfolders(.)
