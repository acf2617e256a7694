# Every variant of the attention kernels. The build and the host's table are both made from these
# lines. A problem gets the DIMS and features of the first line of its family that the GPU can run,
# that holds its dimensions and that has its features. A line begins with its part of a pass: see
# abi/params.h.
#
#   DIMS     the most columns of q and k, and of v
#   TILE     the queries and keys of a block of scores
#   COSTS    the nanoseconds that a thread block on an H100 takes for a block, and for the rest of a
#            tile. host/choose.c picks by them between that line and the next ones that serve, while
#            they differ in nothing but their tiles, packing and modifiers. They are fitted by least
#            squares on a range of shapes, and are estimates for lines WITH more than `packed`.
#   WARPS    of the portable family: a warp's strips of 16 rows; the partners that share those rows;
#            the resident tensors held in registers; the stages of the streamed ones in shared
#            memory; and the thread blocks that a multiprocessor's registers must hold
#   SOURCE   the file in kernels/<family>/, if it is not that of the pass
#   WITH     sets of abi/features.h with no bit in common, which also end the kernel's name. Every
#            forward is `packed`, but for Hopper's plain ones, which that slows by 2%. One with
#            modifiers also gives `maxima`.

# ---- Hopper, in bf16 and fp16, which with FP8 is the dtype of the weights and the output ----

sm90(forward       DIMS  64  64 TILE 128 128 COSTS  930 1500)
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1170 1700)
sm90(forward       DIMS  64  64 TILE 192  80 COSTS  800 1500)
sm90(forward       DIMS  64  64 TILE 128 128 COSTS  930 1500 WITH packed)
sm90(forward       DIMS  64  64 TILE 192  80 COSTS  800 1500 WITH packed)
sm90(forward       DIMS  96  96 TILE 128 128 COSTS 1300 1450 WITH packed)
sm90(forward       DIMS  96  96 TILE 192 112 COSTS 1440 1700)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1230 2600)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS  880 3100)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1230 2600 WITH packed)
sm90(forward       DIMS 192 128 TILE 128 128 COSTS 1550 3300 WITH packed)
sm90(forward       DIMS 192 192 TILE 128  96 COSTS 1400 3700 WITH packed)
sm90(forward       DIMS 256 256 TILE 128  80 COSTS 1530 4250)
sm90(forward       DIMS 256 256 TILE 128  80 COSTS 1530 4250 WITH packed)
sm90(forward       DIMS 512 256 TILE 128  32 COSTS 1130 6000 WITH packed)
sm90(forward       DIMS 576 256 TILE 128  16 COSTS 1000 6000 WITH packed)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1260 1700 WITH maxima)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS  920 3100 WITH maxima)
sm90(forward       DIMS 192 128 TILE 128 128 COSTS 1620 3300 WITH maxima)
sm90(forward       DIMS 256 256 TILE 128  80 COSTS 1580 4250 WITH maxima)

sm90(jvp           DIMS  64  64 TILE 128  96 COSTS 1800 2500)
sm90(jvp           DIMS  64  64 TILE 128  96 COSTS 1950 2500 WITH modified)
sm90(jvp           DIMS 128 128 TILE 128  64 COSTS 2000 5000)
sm90(jvp           DIMS 128 128 TILE 128  32 COSTS 1300 5000 WITH modified)

sm90(backward_dqkv DIMS  64  64 TILE 128 128 COSTS 2130 2700)
sm90(backward_dqkv DIMS  64  64 TILE 128 128 COSTS 2400 3500 WITH modified)
sm90(backward_dqkv DIMS 128 128 TILE  64 128 COSTS 1950 5600)
sm90(backward_dqkv DIMS 128 128 TILE  64 128 COSTS 2050 5600 WITH masked)
sm90(backward_dqkv DIMS 128 128 TILE  64 128 COSTS 2350 5600 WITH modified)

sm90(backward_dq   DIMS  64  64 TILE 192  64 COSTS  860 1650)
sm90(backward_dq   DIMS  96  96 TILE 128  64 COSTS  800 1600)
sm90(backward_dq   DIMS 128 128 TILE 128  64 COSTS 1000 1700)
sm90(backward_dq   DIMS 192 128 TILE 128  64 COSTS 1400 3000)
sm90(backward_dq   DIMS 192 192 TILE 128  64 COSTS 1600 3500)
sm90(backward_dq   DIMS 256 256 TILE 128  48 COSTS 1650 4000)

sm90(backward_dkv  DIMS  64  64 TILE  64 192 COSTS 1150 1750)
sm90(backward_dkv  DIMS  96  96 TILE  64 128 COSTS 1100 2200)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1380 2300)
sm90(backward_dkv  DIMS 192 128 TILE  32 128 COSTS 1100 3500)
sm90(backward_dkv  DIMS 192 192 TILE  64  64 COSTS 1100 3500 SOURCE paired)
sm90(backward_dkv  DIMS 256 256 TILE  48  64 COSTS 1100 4500 SOURCE paired)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1250 1700 WITH masked)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1300 2600 WITH masked)
sm90(backward_dq   DIMS  64  64 TILE 192  64 COSTS  900 1650 WITH masked)
sm90(backward_dq   DIMS 128 128 TILE 128  64 COSTS 1050 1700 WITH masked)
sm90(backward_dkv  DIMS  64  64 TILE  96 128 COSTS 1250 1750 WITH masked)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1450 2300 WITH masked)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1700 1700 WITH modified)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS 1170 3100 WITH capped)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1700 2600 WITH modified)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1500 4250 WITH modified)
sm90(backward_dq   DIMS  64  64 TILE 192  64 COSTS 1200 1650 WITH modified)
sm90(backward_dq   DIMS 128 128 TILE 128  64 COSTS 1250 1700 WITH modified)
sm90(backward_dq   DIMS 256 256 TILE 128  32 COSTS 1400 4000 WITH modified)
sm90(backward_dkv  DIMS  64  64 TILE  96 128 COSTS 1700 1750 WITH modified)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1750 2300 WITH modified)
sm90(backward_dk   DIMS 256 256 TILE  32 128 COSTS 1500 4500 WITH modified)
sm90(backward_dv   DIMS 256 256 TILE  64 128 COSTS 1500 4500 WITH modified)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1900 1700 WITH biased)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1700 2600 WITH biased)
sm90(backward_dq   DIMS  64  64 TILE 192  64 COSTS 1200 1650 WITH biased)
sm90(backward_dq   DIMS 128 128 TILE 128  64 COSTS 1250 1700 WITH biased)
sm90(backward_dkv  DIMS  64  64 TILE  96 128 COSTS 1700 1750 WITH biased)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1750 2300 WITH biased)

sm90(forward       DIMS  64  64 TILE 128  96 COSTS 1130 1700 WITH biased32)
sm90(forward       DIMS 128 128 TILE 128  64 COSTS 1050 2600 WITH biased32)
sm90(backward_dq   DIMS  64  64 TILE 128  64 COSTS 1000 1650 WITH biased32)
sm90(backward_dq   DIMS 128 128 TILE 128  32 COSTS  660 1700 WITH biased32)
sm90(backward_dkv  DIMS  64  64 TILE  64 128 COSTS 1350 1750 WITH biased32)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1950 2300 WITH biased32)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1250 1700 WITH paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1300 2600 WITH paged)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS 1050 3100 WITH paged)
sm90(forward       DIMS 192 128 TILE 128 128 COSTS 1650 3300 WITH paged)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1350 4250 WITH paged)
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1330 1700 WITH masked paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1330 2600 WITH drafts paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1370 2600 WITH masked paged)
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1780 1700 WITH modified paged)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS 1270 3100 WITH capped paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1770 2600 WITH modified paged)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1600 4250 WITH modified paged)
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1980 1700 WITH biased paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1770 2600 WITH biased paged)

sm90(forward       DIMS  64  64 TILE 128 128 COSTS 1200 1500 WITH dequant paged)
sm90(forward       DIMS  64  64 TILE 192  64 COSTS  780 1700 WITH dequant paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1500 2600 WITH dequant paged)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1600 4250 WITH dequant paged)
sm90(forward       DIMS  64  64 TILE 128 128 COSTS 1500 1500 WITH modified dequant paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 2000 2600 WITH modified dequant paged)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1900 4250 WITH modified dequant paged)

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1100 1700 WITH fp8)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1050 2600 WITH fp8)
sm90(forward       DIMS 128 128 TILE 192  80 COSTS  920 3100 WITH fp8)
sm90(forward       DIMS 256 256 TILE 128  80 COSTS 1200 4250 WITH fp8)
sm90(forward       DIMS  64  64 TILE 128 128 COSTS  950 1500 WITH fp8 dequant paged)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1150 2600 WITH fp8 dequant paged)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1100 4250 WITH fp8 dequant paged)

# For the sake of the same bits, lines with the same DIMS must have the same keys in a block.
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1400 1700 WITH invariant)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1400 2600 WITH invariant)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1450 4250 WITH invariant)
sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1900 1700 WITH modified invariant)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1900 2600 WITH modified invariant)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1700 4250 WITH modified invariant)
sm90(forward       DIMS  64  64 TILE 128 128 COSTS 1650 1500 WITH modified dequant invariant)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 2200 2600 WITH modified dequant invariant)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 2000 4250 WITH modified dequant invariant)

sm90(decode        DIMS 576 512 TILE  64  64 WITH modified paged)

# ---- Any GPU, in bf16 and fp16 ----

sm80(forward       DIMS  64  64 TILE 128  96 COSTS 2410 3500 WARPS 2 1 0 1 2)
sm80(forward       DIMS  64  64 TILE 128  64 COSTS 2150 3500 WARPS 2 1 0 1 2 WITH modified serving)
sm80(forward       DIMS 128 128 TILE 128  64 COSTS 2730 4500 WARPS 2 1 0 1 2)
sm80(forward       DIMS 128 128 TILE  64  64 COSTS 1900 3500 WARPS 1 1 1 1 2 WITH modified serving)
sm80(forward       DIMS 256 256 TILE  64  64 COSTS 3300 4000 WARPS 1 1 0 1 2)
sm80(forward       DIMS 256 256 TILE  64  32 COSTS 2080 4000 WARPS 1 1 0 1 2 WITH modified serving)
sm80(forward       DIMS 512 512 TILE  64  32 COSTS 2400 5000 WARPS 1 2 1 1 1 WITH modified serving)
sm80(forward       DIMS 576 576 TILE  32  32 COSTS 2400 5000 WARPS 1 3 1 1 1 WITH modified)

sm80(decode        DIMS  64  64 TILE  16  32 WARPS 1 1 1 4 8 WITH modified serving)
sm80(decode        DIMS 128 128 TILE  16  16 WARPS 1 1 1 4 8 WITH modified serving)
sm80(decode        DIMS 256 256 TILE  16  16 WARPS 1 2 1 4 4 WITH modified serving)
sm80(decode        DIMS 576 512 TILE  16  16 WARPS 1 4 1 4 2 WITH modified serving)

sm80(jvp           DIMS  64  64 TILE  64  64 COSTS 2800 4000 WARPS 1 1 0 1 2 WITH modified)
sm80(jvp           DIMS 128 128 TILE  64  32 COSTS 2800 4500 WARPS 1 1 0 1 2 WITH modified)
sm80(jvp           DIMS 256 256 TILE  64  16 COSTS 2200 5000 WARPS 1 2 0 1 1 WITH modified)
sm80(jvp           DIMS 576 576 TILE  16  16 COSTS 2300 5000 WARPS 1 9 2 1 1 WITH modified)

sm80(weigh         DIMS  64  64 TILE  64  64 COSTS 1600 3000 WARPS 1 1 1 1 4 WITH modified serving)
sm80(weigh         DIMS 128 128 TILE  64  64 COSTS 2400 3000 WARPS 1 1 1 1 3 WITH modified serving)
sm80(weigh         DIMS 256 256 TILE  64  32 COSTS 2000 3000 WARPS 1 1 1 1 2 WITH modified serving)
sm80(weigh         DIMS 576 576 TILE  64  16 COSTS 2000 3000 WARPS 1 1 1 1 2 WITH modified serving)

sm80(short_forward  DIMS  32  32 TILE 64 32 WARPS 1 1 0 1 6 WITH modified)
sm80(short_forward  DIMS  64  64 TILE 64 32 WARPS 1 1 0 1 5 WITH modified)
sm80(short_forward  DIMS 128 128 TILE 64 32 WARPS 1 1 0 1 3 WITH modified)
sm80(short_forward  DIMS 256 256 TILE 64 32 WARPS 1 1 0 1 2 WITH modified)
sm80(short_backward DIMS  32  32 TILE 64 32 WARPS 1 1 0 1 4 WITH modified)
sm80(short_backward DIMS  64  64 TILE 64 32 WARPS 1 1 0 1 3 WITH modified)
sm80(short_backward DIMS 128 128 TILE 64 32 WARPS 1 1 0 1 2 WITH modified)
sm80(short_backward DIMS 256 256 TILE 64 32 WARPS 1 1 0 1 1 WITH modified)

sm80(backward_dqkv DIMS  64  64 TILE  32 128 COSTS 2320 5000 WARPS 2 1 0 2 2)
sm80(backward_dqkv DIMS 128 128 TILE  64 128 COSTS 4070 5000 WARPS 2 2 0 2 1)
sm80(backward_dqkv DIMS 128 128 TILE  64  64 COSTS 4280 5000 WARPS 2 2 0 1 2)
sm80(backward_dqkv DIMS 256 256 TILE  64  64 COSTS 4890 5000 WARPS 1 2 0 1 1)

sm80(backward_dq   DIMS  64  64 TILE  64  64 COSTS 1400 3500 WARPS 1 1 2 2 2 WITH modified)
sm80(backward_dq   DIMS 128 128 TILE  64  32 COSTS 1400 4000 WARPS 1 1 2 2 2 WITH modified)
sm80(backward_dq   DIMS 256 256 TILE  64  32 COSTS 1600 4500 WARPS 1 2 2 2 1 WITH modified)
sm80(backward_dq   DIMS 512 512 TILE  32  16 COSTS 1050 4500 WARPS 1 4 2 2 1)
sm80(backward_dq   DIMS 512 512 TILE  32  16 COSTS 1220 4500 WARPS 1 4 2 2 1 WITH modified)
sm80(backward_dq   DIMS 576 576 TILE  32  16 COSTS 1500 4500 WARPS 1 3 2 2 1 WITH modified)

sm80(backward_dkv  DIMS  64  64 TILE  64  64 COSTS 1900 4000 WARPS 1 1 0 2 2 WITH modified)
sm80(backward_dkv  DIMS 128 128 TILE  32  64 COSTS 1900 4500 WARPS 1 1 0 2 2 WITH modified)
sm80(backward_dkv  DIMS 256 256 TILE  16  64 COSTS 1460 5000 WARPS 1 2 1 2 1 WITH modified)
sm80(backward_dkv  DIMS 512 512 TILE  16  32 COSTS 1450 5000 WARPS 1 4 2 2 1)
sm80(backward_dkv  DIMS 512 512 TILE  16  32 COSTS 1690 5000 WARPS 1 4 2 2 1 WITH modified)
sm80(backward_dkv  DIMS 576 576 TILE  16  16 COSTS 1500 5000 WARPS 1 9 2 2 1 WITH modified)

# ---- Any GPU, in fp32 ----

sm80_fp32(forward       DIMS  64  64 TILE 128  32 COSTS 4600 5000 WARPS 2 1 0 1 2 WITH modified serving)
sm80_fp32(forward       DIMS 128 128 TILE  64  32 COSTS 5000 5000 WARPS 1 1 0 1 2 WITH modified serving)
sm80_fp32(forward       DIMS 256 256 TILE  64  32 COSTS 5500 5000 WARPS 1 2 1 1 1 WITH modified serving)
sm80_fp32(forward       DIMS 512 512 TILE  32  16 COSTS 3300 5000 WARPS 1 4 1 1 1 WITH modified serving)
sm80_fp32(forward       DIMS 576 576 TILE  16  16 COSTS 2400 5000 WARPS 1 9 1 1 1 WITH modified serving)

sm80_fp32(decode        DIMS 128 128 TILE  16  16 WARPS 1 2 1 4 4 WITH modified serving)

sm80_fp32(jvp           DIMS  64  64 TILE  64  16 COSTS 4000 4000 WARPS 1 1 0 1 2 WITH modified)
sm80_fp32(jvp           DIMS 128 128 TILE  32  16 COSTS 4000 5000 WARPS 1 2 0 1 2 WITH modified)
sm80_fp32(jvp           DIMS 256 256 TILE  32  16 COSTS 4800 5000 WARPS 1 4 2 1 1 WITH modified)
sm80_fp32(jvp           DIMS 576 576 TILE  16  16 COSTS 7500 5000 WARPS 1 9 2 1 1 WITH modified)

sm80_fp32(weigh         DIMS 128 128 TILE  64  32 COSTS 3000 3000 WARPS 1 1 0 1 2 WITH modified serving)
sm80_fp32(weigh         DIMS 576 576 TILE  16  16 COSTS 1500 3000 WARPS 1 9 1 1 1 WITH modified serving)

sm80_fp32(backward_dqkv DIMS  64  64 TILE  32  64 COSTS 5800 5000 WARPS 1 1 0 2 2)
sm80_fp32(backward_dqkv DIMS 128 128 TILE  32  64 COSTS 5800 5000 WARPS 1 2 0 2 1)

sm80_fp32(backward_dq   DIMS  64  64 TILE  64  32 COSTS 3600 4000 WARPS 1 1 0 2 2 WITH modified)
sm80_fp32(backward_dq   DIMS 128 128 TILE  64  16 COSTS 4100 5000 WARPS 1 1 0 2 2 WITH modified)
sm80_fp32(backward_dq   DIMS 256 256 TILE  32  16 COSTS 2400 5000 WARPS 1 4 2 2 1 WITH modified)
sm80_fp32(backward_dq   DIMS 512 512 TILE  16  16 COSTS 3500 5000 WARPS 1 8 2 1 1 WITH modified)
sm80_fp32(backward_dq   DIMS 576 576 TILE  16  16 COSTS 4000 5000 WARPS 1 9 2 1 1 WITH modified)

sm80_fp32(backward_dkv  DIMS  64  64 TILE  32  64 COSTS 4800 4000 WARPS 1 1 0 2 2 WITH modified)
sm80_fp32(backward_dkv  DIMS 128 128 TILE  16  64 COSTS 5500 5000 WARPS 1 1 0 2 2 WITH modified)
sm80_fp32(backward_dkv  DIMS 256 256 TILE  16  32 COSTS 3200 5000 WARPS 1 4 2 2 1 WITH modified)
sm80_fp32(backward_dkv  DIMS 512 512 TILE  16  16 COSTS 4500 5000 WARPS 1 8 2 1 1 WITH modified)
sm80_fp32(backward_dkv  DIMS 576 576 TILE  16  16 COSTS 5000 5000 WARPS 1 9 2 1 1 WITH modified)

# ---- With a user's functions. These come last, and stay PTX: see host/splice.c ----

sm90(forward       DIMS  64  64 TILE 192 128 COSTS 1700 1700 WITH modified programmed)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1700 2600 WITH modified programmed)
sm90(forward       DIMS 128 128 TILE 192  64 COSTS 1170 3100 WITH modified programmed)
sm90(forward       DIMS 256 256 TILE 128  64 COSTS 1500 4250 WITH modified programmed)
sm90(forward       DIMS 128 128 TILE 128 128 COSTS 1770 2600 WITH modified paged programmed)
sm90(backward_dqkv DIMS  64  64 TILE  64 128 COSTS 1300 3500 WITH modified programmed)
sm90(backward_dqkv DIMS 128 128 TILE  64 128 COSTS 2350 5600 WITH modified programmed)
sm90(backward_dq   DIMS  64  64 TILE 192  64 COSTS 1200 1650 WITH modified programmed)
sm90(backward_dq   DIMS 128 128 TILE 128  64 COSTS 1250 1700 WITH modified programmed)
sm90(backward_dq   DIMS 256 256 TILE 128  32 COSTS 1400 4000 WITH modified programmed)
sm90(backward_dkv  DIMS  64  64 TILE  96 128 COSTS 1700 1750 WITH modified programmed)
sm90(backward_dkv  DIMS 128 128 TILE  64 128 COSTS 1750 2300 WITH modified programmed)
sm90(backward_dk   DIMS 256 256 TILE  32 128 COSTS 1500 4500 WITH modified programmed)
sm90(backward_dv   DIMS 256 256 TILE  64 128 COSTS 1500 4500 WITH modified programmed)

sm80(forward       DIMS 128 128 TILE  64  64 COSTS 1900 3500 WARPS 1 1 1 1 2 WITH modified serving programmed)
sm80(forward       DIMS 256 256 TILE  64  32 COSTS 2080 4000 WARPS 1 1 0 1 2 WITH modified serving programmed)
sm80(forward       DIMS 512 512 TILE  64  32 COSTS 2400 5000 WARPS 1 2 1 1 1 WITH modified serving programmed)
sm80(forward       DIMS 576 576 TILE  32  32 COSTS 2400 5000 WARPS 1 3 1 1 1 WITH modified programmed)
sm80(decode        DIMS 128 128 TILE  16  16 WARPS 1 1 1 4 8 WITH modified serving programmed)
sm80(decode        DIMS 576 512 TILE  16  16 WARPS 1 4 1 4 2 WITH modified serving programmed)
sm80(jvp           DIMS 128 128 TILE  64  32 COSTS 2800 4500 WARPS 1 1 0 1 2 WITH modified programmed)
sm80(jvp           DIMS 576 576 TILE  16  16 COSTS 2300 5000 WARPS 1 9 2 1 1 WITH modified programmed)
sm80(weigh         DIMS 128 128 TILE  64  64 COSTS 2400 3000 WARPS 1 1 1 1 3 WITH modified serving programmed)
sm80(weigh         DIMS 576 576 TILE  64  16 COSTS 2000 3000 WARPS 1 1 1 1 2 WITH modified serving programmed)
sm80(backward_dq   DIMS 128 128 TILE  64  32 COSTS 1400 4000 WARPS 1 1 2 2 2 WITH modified programmed)
sm80(backward_dq   DIMS 576 576 TILE  32  16 COSTS 1500 4500 WARPS 1 3 2 2 1 WITH modified programmed)
sm80(backward_dkv  DIMS 128 128 TILE  32  64 COSTS 1900 4500 WARPS 1 1 0 2 2 WITH modified programmed)
sm80(backward_dkv  DIMS 576 576 TILE  16  16 COSTS 1500 5000 WARPS 1 9 2 2 1 WITH modified programmed)

sm80_fp32(forward      DIMS 128 128 TILE 64 32 COSTS 5000 5000 WARPS 1 1 0 1 2 WITH modified serving programmed)
sm80_fp32(forward      DIMS 576 576 TILE 16 16 COSTS 2400 5000 WARPS 1 9 1 1 1 WITH modified serving programmed)
sm80_fp32(jvp          DIMS 576 576 TILE 16 16 COSTS 7500 5000 WARPS 1 9 2 1 1 WITH modified programmed)
sm80_fp32(weigh        DIMS 576 576 TILE 16 16 COSTS 1500 3000 WARPS 1 9 1 1 1 WITH modified serving programmed)
sm80_fp32(backward_dq  DIMS 128 128 TILE 64 16 COSTS 4100 5000 WARPS 1 1 0 2 2 WITH modified programmed)
sm80_fp32(backward_dq  DIMS 576 576 TILE 16 16 COSTS 4000 5000 WARPS 1 9 2 1 1 WITH modified programmed)
sm80_fp32(backward_dkv DIMS 128 128 TILE 16 64 COSTS 5500 5000 WARPS 1 1 0 2 2 WITH modified programmed)
sm80_fp32(backward_dkv DIMS 576 576 TILE 16 16 COSTS 5000 5000 WARPS 1 9 2 1 1 WITH modified programmed)
