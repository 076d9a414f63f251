# Included in llama-cpp-python's build, to leave out the parts of llama.cpp that specdec never loads.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
set(LLAVA_BUILD OFF CACHE BOOL "" FORCE)
