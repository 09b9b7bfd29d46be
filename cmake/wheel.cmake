# What a Python wheel holds beside the package. The programs find the library by their RPATH.
set_target_properties(embtier PROPERTIES INSTALL_RPATH "$ORIGIN")
set_target_properties(embtier_program tierbench PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS embtier embtier_python LIBRARY DESTINATION lib)
install(FILES api/c/embtier.h DESTINATION include)
install(TARGETS embtier_program tierbench RUNTIME DESTINATION bin)

# What unpack.cmake fetched goes along, each under the name that the loader asks for.
file(GLOB BUNDLED ${UNPACKED}/runtime/*)
install(PROGRAMS ${BUNDLED} DESTINATION lib)

# auditwheel bundles these too.
foreach(name uring isal lz4 xxhash jansson csv event ssl)
  foreach(root / ${UNPACKED}/)
    install(FILES ${root}usr/share/doc/lib${name}-dev/copyright OPTIONAL
      DESTINATION licenses RENAME lib${name})
  endforeach()
endforeach()
