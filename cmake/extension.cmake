# The Python extension. It includes no torch and no GPU header.
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "\"[^\"]+\"" version "${version_line}")

file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS ${bindings})
target_include_directories(_core PRIVATE csrc)
target_compile_definitions(_core PRIVATE EP_VERSION=${version})
target_compile_options(_core PRIVATE ${EP_WARNINGS})
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi
                  PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION ep)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION ep)
