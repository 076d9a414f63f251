# Included in llama-cpp-python's build. It leaves out what specdec never loads, and adds the RPC back end.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
set(LLAVA_BUILD OFF CACHE BOOL "" FORCE)
set(GGML_RPC ON CACHE BOOL "")
