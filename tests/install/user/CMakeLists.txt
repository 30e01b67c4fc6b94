cmake_minimum_required(VERSION 3.13)
project(user C)

find_package(mircuda ${WANTED} REQUIRED)

add_executable(shared layer.c)
target_link_libraries(shared PRIVATE mircuda::mircuda)

add_executable(static layer.c)
target_link_libraries(static PRIVATE mircuda::static)
