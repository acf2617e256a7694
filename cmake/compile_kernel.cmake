# Compiles one kernel and reads what ptxas says of it. A C75xx message means that the matrix
# products were serialised or the registers not reassigned: the build would succeed and be slow.
set(spill_allowance 48) # bytes; enough for a few values that are used once a tile
if(IMAGE MATCHES "_paged|_invariant")
  set(spill_allowance 72) # their producers have two loaders
endif()
if(IMAGE MATCHES "_drafts|_masked|_capped|_modified|_biased|_dbias|_jvp")
  set(spill_allowance 160) # their producers have more to do, or sums and scores fill the registers
endif()
if(IMAGE MATCHES "_(masked|modified|biased).*_(paged|invariant)")
  set(spill_allowance 256) # for both reasons, and a dequantising warpgroup takes registers too
endif()
if(IMAGE MATCHES "/sm80_[^/]*$")
  set(spill_allowance 384) # with no producers, each warp also keeps the state of the loads
endif()
if(IMAGE MATCHES "_fp32_d576")
  set(spill_allowance 512) # nine warps get the registers of twelve, 168 for each thread
endif()
if(IMAGE MATCHES "_jvp_fp32_d576")
  set(spill_allowance 768) # and these hold two tensors and two outputs in them
endif()

# PTX that serves both 16-bit dtypes becomes that of one: see src/cuda/ptx/warp.cuh.
if(DTYPE)
  cmake_path(GET IMAGE STEM name)
  string(COMPARE EQUAL ${DTYPE} f16 is_fp16)
  file(READ ${SOURCE} ptx)
  string(REPLACE DTYPE ${DTYPE} ptx "${ptx}")
  string(REPLACE IS_FP16 ${is_fp16} ptx "${ptx}")
  string(REPLACE KERNEL ${name} ptx "${ptx}")
  set(SOURCE ${IMAGE}.ptx)
  file(WRITE ${SOURCE} "${ptx}")
endif()

execute_process(COMMAND ${NVCC} ${FLAGS} ${SOURCE} -o ${IMAGE}
                RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
if(failed)
  message(FATAL_ERROR "${report}")
endif()

# The library holds this PTX as it is, so it loses its indentation and all comments but markers.
if(IMAGE MATCHES "(programmed|classify|routines)[.]ptx$")
  file(READ ${IMAGE} ptx)
  string(REGEX REPLACE "// (begin|end) inline asm" "" ptx "${ptx}")
  string(REGEX REPLACE "\n[ \t\n]+" "\n" ptx "${ptx}")
  string(REPLACE " \t" " " ptx "${ptx}")
  string(REPLACE ", " "," ptx "${ptx}")
  file(WRITE ${IMAGE} "${ptx}")
endif()

string(REGEX MATCHALL "[0-9]+ bytes spill stores" spills "${report}") # for each architecture
list(SORT spills COMPARE NATURAL ORDER DESCENDING)
string(REGEX MATCH "^[0-9]+" spills "${spills}")
if(spills GREATER spill_allowance OR report MATCHES "C75[0-9][0-9]|warning")
  if(STRICT)
    file(REMOVE ${IMAGE})
    message(FATAL_ERROR "${report}")
  endif()
  message(WARNING "${report}")
endif()
