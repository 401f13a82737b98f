// A copy-on-write view of the filesystem, as a library that a trial's processes preload.
//
// The library is loaded through a link in the trial's folder, which also holds:
//   copy/     the private files, each at its own absolute path below this folder
//   marks/    one link for each path that is shadowed, was copied, or was read back
//   shm/      the names that the trial has added to /dev/shm
//   names     a Bloom filter of the shadowed names, which all the processes map
//   writable  the paths that are written for real, each ended by a zero byte
//
// Once a path is shadowed, the real entry no longer shows there, and neither does anything below
// it. What shows is its private copy, or nothing if there is none. Nothing here protects a file:
// the kernel does that, also against a bug in this library.
//
// Most functions return 0, or -1 with errno set, so `a() ?: b()` stops at the first failure.

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE  // its inline wrappers would collide with the functions in libc.c
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// The function of this name that would have been called without this library.
#define NEXT(name)                             \
  ({                                           \
    static void *next;                         \
    if (!next) next = dlsym(RTLD_NEXT, #name); \
    (__typeof__(&name))next;                   \
  })
#define CHECKED(number, a, b, c, d, e) \
  checked_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))
#define FAIL(error) (errno = (error), -1)
#define SHM "/dev/shm/"

#pragma GCC visibility push(hidden)

typedef enum {
  MISSING,
  REAL,     // the user's own, which must be copied before it is changed
  PRIVATE,  // in the private copy
  DIRECT,   // where the trial may really write, whether or not it exists yet
} Layer;

typedef struct {
  Layer layer;
  char path[PATH_MAX];    // as the trial sees it: absolute, and without links
  char actual[PATH_MAX];  // what the kernel is given
  struct stat status;     // st_mode is 0 if there is nothing
  ino_t real_parent;      // 0 in a private folder
} Entry;

// paths.c: where a path leads.
extern char library[PATH_MAX];
bool may_be_shadowed(int dir, const char *path);
bool has_changed_entries(int dir);
bool is_shadowed(const char *path);
bool is_writable_root(const char *path);
int resolve(int dir, const char *path, bool follows, Entry *entry);
int path_of_descriptor(int descriptor, char *path);
int own_file(char *file, const char *folder, const char *path);
bool strip_copy_prefix(char *path);
void note_working_directory(void);
void add_name(const Entry *entry);
int mark(char kind, const char *path);
void unmark(char kind, const char *path);
const char *path_to_read(int dir, const char *path, bool follows, Entry *entry);
enum { SHADOWED = 's', COPIED = 'c', READ_BACK = 'r' };

// changes.c: how the private copy is changed.
long checked_call(long number, long a, long b, long c, long d, long e);
void note_shared(const char *prefix, const char *name, bool is_added);
const char *path_to_open(int dir, const char *path, int flags, Entry *entry);
const char *path_to_create(int dir, const char *path, Entry *entry);
int make_folder(int dir, const char *path, mode_t mode);
int remove_entry(int dir, const char *path, int flags);
int rename_entry(int from_dir, const char *from, int to_dir, const char *to, unsigned flags);
int link_entry(int from_dir, const char *from, int to_dir, const char *to, int flags);
int change_mode(int dir, const char *path, mode_t mode, int flags);
int change_times(int dir, const char *path, const struct timespec *times, int flags);

#pragma GCC visibility pop
