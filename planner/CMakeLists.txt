# The capacity planner: the commands tierbench plan and tierbench probe.
file(GLOB PLANNER_SOURCES CONFIGURE_DEPENDS *.c)
add_library(embtier_planner STATIC ${PLANNER_SOURCES})
target_link_libraries(embtier_planner PUBLIC embtier_workload)
