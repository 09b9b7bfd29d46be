find_library(CSV_LIBRARY csv)
if(NOT CSV_LIBRARY)
  message(FATAL_ERROR "tierbench needs libcsv (libcsv-dev); or build with -DEMBTIER_PROGRAMS=OFF")
endif()

file(GLOB PARTS CONFIGURE_DEPENDS costs/*.c plan/*.c run/*.c trace/*.c)
add_executable(tierbench main.c key_set.c latency.c workload.c zipf.c ${PARTS})
target_include_directories(tierbench PRIVATE .)
target_link_libraries(tierbench PRIVATE embtier_formats ${CSV_LIBRARY})

include(compare.cmake)
