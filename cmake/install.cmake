# `cmake --install`, for find_package(fusenorm) and pkg-config. A wheel leaves these out.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusenorm)
configure_file(cmake/fusenormConfig.cmake.in fusenormConfig.cmake @ONLY)
write_basic_package_version_file(fusenormConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fusenorm.pc.in fusenorm.pc @ONLY)

install(FILES ${PROJECT_BINARY_DIR}/fusenorm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(TARGETS fusenorm fusenorm_c EXPORT fusenormTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/fusenorm TYPE INCLUDE)
install(EXPORT fusenormTargets NAMESPACE fusenorm:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/fusenormConfig.cmake
              ${PROJECT_BINARY_DIR}/fusenormConfigVersion.cmake DESTINATION ${package_folder})
