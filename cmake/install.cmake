# What "make install" lays down. Nothing in it names the prefix, so the tree can be moved.
if(NOT DEFINED CMAKE_INSTALL_LIBDIR)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(PACKAGE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/embtier)

install(TARGETS embtier EXPORT embtier INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES api/c/embtier.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT embtier NAMESPACE embtier:: FILE embtierConfig.cmake DESTINATION ${PACKAGE_DIR})
write_basic_package_version_file(embtierConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/embtierConfigVersion.cmake DESTINATION ${PACKAGE_DIR})

file(RELATIVE_PATH PC_TO_PREFIX ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/embtier.pc.in embtier.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/embtier.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(EMBTIER_PROGRAMS)
  file(RELATIVE_PATH BIN_TO_LIB ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(embtier_program tierbench PROPERTIES INSTALL_RPATH "$ORIGIN/${BIN_TO_LIB}")
  install(TARGETS embtier_program tierbench)
endif()
