#pragma once

// Makes one function of a whole per-packet loop. With a sanitizer, GCC takes minutes over one of that size.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define RPDK_FLATTEN
#else
#define RPDK_FLATTEN [[gnu::flatten]]
#endif
