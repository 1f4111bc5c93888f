# find_package(Sidelane) gives the targets Sidelane::sidelane, which is shared, and Sidelane::static.
if(TARGET Sidelane::sidelane)
  return()
endif()

# Links are followed first, since /lib can be one to /usr/lib.
get_filename_component(_sidelane_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_sidelane_prefix "${_sidelane_prefix}/../../.." ABSOLUTE)
separate_arguments(_sidelane_needed UNIX_COMMAND "@NEEDED@")

add_library(Sidelane::sidelane SHARED IMPORTED)
set_target_properties(Sidelane::sidelane PROPERTIES
  IMPORTED_LOCATION "${_sidelane_prefix}/lib/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_sidelane_prefix}/include")

add_library(Sidelane::static STATIC IMPORTED)
set_target_properties(Sidelane::static PROPERTIES
  IMPORTED_LOCATION "${_sidelane_prefix}/lib/libsidelane.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_sidelane_prefix}/include"
  INTERFACE_LINK_LIBRARIES "${_sidelane_needed}")

unset(_sidelane_prefix)
unset(_sidelane_needed)
