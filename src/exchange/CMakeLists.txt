epflow_sources(arguments.c backward.c calls.c combine.c dispatch.c handle.c overlaps.c prepare.c)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
    cmake_path(GET part PARENT_PATH folder)
    add_subdirectory(${folder})
endforeach()
