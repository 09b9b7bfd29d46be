foreach(case made_up formats bad_input interrupt criteo)
  embtier_register(demo_${case} sh ${CMAKE_CURRENT_SOURCE_DIR}/demo.sh $<TARGET_FILE:demo> ${case})
  set_tests_properties(demo_${case} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
