file(GLOB BENCH_SOURCES CONFIGURE_DEPENDS costs/*.c run/*.c)
add_executable(tierbench main.c latency.c ${BENCH_SOURCES})
target_link_libraries(tierbench PRIVATE embtier_planner)

include(compare.cmake)
