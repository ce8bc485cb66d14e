epflow_sources(bootstrap.c loader.c host_memory.c peer_memory.c segment.c socket.c
               rendezvous.c system.c)

# Each folder with a list of its own is a plug-in.
file(GLOB plugins CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(plugin ${plugins})
    cmake_path(GET plugin PARENT_PATH folder)
    add_subdirectory(${folder})
endforeach()
