#pragma once

// Makes one function of a whole per-packet loop. Under ASan, GCC takes many minutes over a function of that size.
#ifdef __SANITIZE_ADDRESS__
#define RPDK_FLATTEN
#else
#define RPDK_FLATTEN [[gnu::flatten]]
#endif
