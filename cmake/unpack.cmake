# pip builds without root, so the packages that the system lacks are unpacked into the build.
set(UNPACKED ${PROJECT_BINARY_DIR}/unpacked)
execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/packages.sh unpack=${UNPACKED} library programs
  RESULT_VARIABLE FAILED ERROR_VARIABLE REMEDY)
if(FAILED)
  message(FATAL_ERROR "${REMEDY}")
endif()
if(EXISTS ${UNPACKED}/usr)
  list(APPEND CMAKE_PREFIX_PATH ${UNPACKED}/usr)
  # OpenSSL keeps its generated headers in the second folder.
  include_directories(SYSTEM ${UNPACKED}/usr/include ${UNPACKED}/usr/include/${CMAKE_LIBRARY_ARCHITECTURE})
  # For an unpacked pkg-config.
  set(ENV{LD_LIBRARY_PATH} "${UNPACKED}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}:$ENV{LD_LIBRARY_PATH}")
endif()
