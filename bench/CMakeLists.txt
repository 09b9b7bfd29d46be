file(GLOB BENCH_SOURCES CONFIGURE_DEPENDS costs/*.c run/*.c)
add_executable(tierbench main.c latency.c ${BENCH_SOURCES})
target_link_libraries(tierbench PRIVATE embtier_planner)

include(compare.cmake)

# The timed part of attached.py. It is not installed.
file(GLOB ATTACHED_SOURCES CONFIGURE_DEPENDS attached/*.c)
add_executable(attached_bench ${ATTACHED_SOURCES})
target_link_libraries(attached_bench PRIVATE embtier_cli)
