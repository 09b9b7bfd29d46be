pkg_check_modules(LIBEVENT REQUIRED libevent_core libevent_extra libevent_pthreads)

file(GLOB SERVER_SOURCES CONFIGURE_DEPENDS *.c commands/*.c)
add_library(embtier_server STATIC ${SERVER_SOURCES})
target_include_directories(embtier_server PUBLIC .)
# Not the whole of libevent_pthreads' list, which repeats the others as libevent.so.
target_link_libraries(embtier_server PUBLIC embtier_cli
  ${pkgcfg_lib_LIBEVENT_event_core} ${pkgcfg_lib_LIBEVENT_event_extra} ${pkgcfg_lib_LIBEVENT_event_pthreads})
target_link_libraries(embtier_program PRIVATE embtier_server)
