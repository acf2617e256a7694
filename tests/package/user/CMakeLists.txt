# A user's project in one LANGUAGE, which links SOURCE to each library. It takes cattn from
# CHECKOUT if that is given, and else from where it is installed.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES ${LANGUAGE})

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} cattn EXCLUDE_FROM_ALL)
else()
  find_package(cattn 0.1 REQUIRED)
endif()

add_executable(shared ${SOURCE})
target_link_libraries(shared PRIVATE cattn::cattn)
add_executable(static ${SOURCE})
target_link_libraries(static PRIVATE cattn::cattn_static)
