/* What processors (base.h) and GPUs (gpu.h) define alike. */
#pragma once

#define GG_PASTE(a, b, c, d) a##b##c##d
#define GG_JOIN(a, b, c, d) GG_PASTE(a, b, c, d)

#define GG_PI 3.14159265358979323846
#define GG_LN2 0.69314718055994530942
#define GG_LOG2E 1.44269504088896340736
#define GG_LOG10E 0.43429448190325182765
