// Stands in for the C library's functions that take a path, and gives them the overlay's.

#include "overlay.h"

#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <ucontext.h>

// Another name for a function. On a 64-bit system, "64" in a name makes no difference.
#define ALIAS(name, other) \
  __asm__(".globl " #other "\n.type " #other ", %function\n.set " #other ", " #name)
#define ALIAS64(name) ALIAS(name, name##64)
#define FOLLOWS(flags) !((flags) & AT_SYMLINK_NOFOLLOW)

// Looking

// Defines a function that only reads `path`, from its parameters and their names.
#define READS(type, name, dir, follows, parameters, arguments) \
  type name parameters {                                       \
    Entry entry;                                               \
    path = path_to_read(dir, path, follows, &entry);           \
    return path ? NEXT(name) arguments : -1;                   \
  }

READS(int, access, AT_FDCWD, true, (const char *path, int mode), (path, mode));
READS(int, euidaccess, AT_FDCWD, true, (const char *path, int mode), (path, mode));
READS(int, faccessat, dir, FOLLOWS(flags), (int dir, const char *path, int mode, int flags),
      (dir, path, mode, flags));
READS(int, statfs, AT_FDCWD, true, (const char *path, struct statfs *disk), (path, disk));
READS(int, statvfs, AT_FDCWD, true, (const char *path, struct statvfs *disk), (path, disk));
READS(ssize_t, readlink, AT_FDCWD, false, (const char *path, char *text, size_t size),
      (path, text, size));
READS(ssize_t, readlinkat, dir, false, (int dir, const char *path, char *text, size_t size),
      (dir, path, text, size));
READS(ssize_t, listxattr, AT_FDCWD, true, (const char *path, char *list, size_t size),
      (path, list, size));
READS(ssize_t, llistxattr, AT_FDCWD, false, (const char *path, char *list, size_t size),
      (path, list, size));
READS(ssize_t, getxattr, AT_FDCWD, true,
      (const char *path, const char *key, void *value, size_t size), (path, key, value, size));
READS(ssize_t, lgetxattr, AT_FDCWD, false,
      (const char *path, const char *key, void *value, size_t size), (path, key, value, size));
ALIAS(euidaccess, eaccess);
ALIAS64(statfs);
ALIAS64(statvfs);

// Before glibc 2.33 there is no next `stat`, and programs that were built then call `__xstat`.
static int status_of(int dir, const char *path, struct stat *status, int flags) {
  Entry entry;
  path = path_to_read(dir, path, FOLLOWS(flags), &entry);
  return path ? syscall(SYS_newfstatat, dir, path, status, flags) : -1;
}

int stat(const char *path, struct stat *status) { return status_of(AT_FDCWD, path, status, 0); }
int lstat(const char *path, struct stat *status) {
  return status_of(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
int fstatat(int dir, const char *path, struct stat *status, int flags) {
  return status_of(dir, path, status, flags);
}
int __xstat(int version, const char *path, struct stat *status) {
  return status_of(AT_FDCWD, path, status, 0);
}
int __lxstat(int version, const char *path, struct stat *status) {
  return status_of(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
int __fxstatat(int version, int dir, const char *path, struct stat *status, int flags) {
  return status_of(dir, path, status, flags);
}
ALIAS64(stat);
ALIAS64(lstat);
ALIAS64(fstatat);
ALIAS64(__xstat);
ALIAS64(__lxstat);
ALIAS64(__fxstatat);

// Rust's library calls it with no path, to learn from the error whether the kernel has it.
int statx(int dir, const char *path, int flags, unsigned mask, struct statx *status) {
  Entry entry;
  errno = EFAULT;
  path = path_to_read(dir, path, FOLLOWS(flags), &entry);
  return path ? NEXT(statx)(dir, path, flags, mask, status) : -1;
}

char *realpath(const char *path, char *resolved) {
  Entry entry;
  errno = EINVAL;
  if (!(path = path_to_read(AT_FDCWD, path, true, &entry))) return NULL;
  // Before glibc 2.36 the next one is its oldest version, which must be given a buffer.
  if (entry.layer == DIRECT && !NEXT(realpath)(path, entry.path)) return NULL;
  return resolved ? strcpy(resolved, entry.path) : strdup(entry.path);
}
ALIAS(realpath, __realpath_chk);

char *getcwd(char *path, size_t size) {
  if ((path = NEXT(getcwd)(path, size))) strip_copy_prefix(path);
  return path;
}
ALIAS(getcwd, __getcwd_chk);

int chdir(const char *path) {
  Entry entry;
  if (!(path = path_to_read(AT_FDCWD, path, true, &entry)) || NEXT(chdir)(path)) return -1;
  return note_working_directory(), 0;
}

int fchdir(int dir) { return NEXT(fchdir)(dir) ?: (note_working_directory(), 0); }

// Opening

static int open_file(int dir, const char *path, int flags, mode_t mode) {
  Entry entry;
  path = path_to_open(dir, path, flags, &entry);
  return path ? NEXT(openat)(dir, path, flags, mode) : -1;
}

// The mode that may follow `flags`. The kernel ignores it unless it is needed.
#define MODE                            \
  ({                                    \
    va_list rest;                       \
    va_start(rest, flags);              \
    mode_t mode = va_arg(rest, mode_t); \
    va_end(rest);                       \
    mode;                               \
  })
int open(const char *path, int flags, ...) { return open_file(AT_FDCWD, path, flags, MODE); }
int openat(int dir, const char *path, int flags, ...) { return open_file(dir, path, flags, MODE); }
int creat(const char *path, mode_t mode) { return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALIAS64(open);
ALIAS64(openat);
ALIAS64(creat);
ALIAS(open, __open_2);
ALIAS(open, __open64_2);
ALIAS(openat, __openat_2);
ALIAS(openat, __openat64_2);

static int flags_of(const char *mode) {
  int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT : 0;
  return flags | (flags || strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}

FILE *fopen(const char *path, const char *mode) {
  Entry entry;
  path = path_to_open(AT_FDCWD, path, flags_of(mode), &entry);
  return path ? NEXT(fopen)(path, mode) : NULL;
}

FILE *freopen(const char *path, const char *mode, FILE *stream) {
  Entry entry;
  if (path && !(path = path_to_open(AT_FDCWD, path, flags_of(mode), &entry))) return NULL;
  return NEXT(freopen)(path, mode, stream);
}
ALIAS64(fopen);
ALIAS64(freopen);

int truncate(const char *path, off_t length) {
  int file = open(path, O_WRONLY | O_CLOEXEC | (length ? 0 : O_TRUNC), 0);
  if (file < 0) return -1;
  int failed = ftruncate(file, length);
  return close(file) ?: failed;
}
ALIAS64(truncate);

// The C library would make a temporary file without calling any of these functions.
static int fill_in(char *template, int suffix) {
  unsigned char random[6];
  char *end = template + strlen(template) - suffix;
  if (end - template < 6 || strncmp(end - 6, "XXXXXX", 6)) return FAIL(EINVAL);
  if (getentropy(random, 6)) return -1;
  for (int nth = 0; nth < 6; nth++)
    end[nth - 6] = (random[nth] & 128 ? 'a' : 'A') + random[nth] % 26;
  return 0;
}

int mkostemps(char *template, int suffix, int flags) {
  return fill_in(template, suffix)
             ?: open(template, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
}
int mkstemps(char *template, int suffix) { return mkostemps(template, suffix, 0); }
int mkostemp(char *template, int flags) { return mkostemps(template, 0, flags); }
int mkstemp(char *template) { return mkostemps(template, 0, 0); }
char *mkdtemp(char *template) {
  return fill_in(template, 0) || mkdir(template, 0700) ? NULL : template;
}
ALIAS64(mkostemps);
ALIAS64(mkstemps);
ALIAS64(mkostemp);
ALIAS64(mkstemp);

// Changing

int mkdirat(int dir, const char *path, mode_t mode) { return make_folder(dir, path, mode); }
int mkdir(const char *path, mode_t mode) { return make_folder(AT_FDCWD, path, mode); }
int unlinkat(int dir, const char *path, int flags) { return remove_entry(dir, path, flags); }
int unlink(const char *path) { return remove_entry(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return remove_entry(AT_FDCWD, path, AT_REMOVEDIR); }
int remove(const char *path) { return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1; }
int renameat2(int from_dir, const char *from, int to_dir, const char *to, unsigned flags) {
  return rename_entry(from_dir, from, to_dir, to, flags);
}
int renameat(int from_dir, const char *from, int to_dir, const char *to) {
  return rename_entry(from_dir, from, to_dir, to, 0);
}
int rename(const char *from, const char *to) {
  return rename_entry(AT_FDCWD, from, AT_FDCWD, to, 0);
}
int linkat(int from_dir, const char *from, int to_dir, const char *to, int flags) {
  return link_entry(from_dir, from, to_dir, to, flags);
}
int link(const char *from, const char *to) { return link_entry(AT_FDCWD, from, AT_FDCWD, to, 0); }
int fchmodat(int dir, const char *path, mode_t mode, int flags) {
  return change_mode(dir, path, mode, flags);
}
int chmod(const char *path, mode_t mode) { return change_mode(AT_FDCWD, path, mode, 0); }
int fchmod(int file, mode_t mode) { return change_mode(file, NULL, mode, 0); }
int utimensat(int dir, const char *path, const struct timespec times[2], int flags) {
  return change_times(dir, path, times, flags);
}
int futimens(int file, const struct timespec times[2]) {
  return change_times(file, NULL, times, 0);
}

int symlinkat(const char *target, int dir, const char *path) {
  Entry entry;
  if (!(path = path_to_create(dir, path, &entry))) return -1;
  add_name(&entry);  // even in a writable folder, it may lead to a private file
  return NEXT(symlinkat)(target, dir, path);
}
int symlink(const char *target, const char *path) { return symlinkat(target, AT_FDCWD, path); }

int mkfifo(const char *path, mode_t mode) {
  Entry entry;
  return (path = path_to_create(AT_FDCWD, path, &entry)) ? NEXT(mkfifo)(path, mode) : -1;
}

// safetensors and other Rust code rename without the C library. The seccomp filter traps that.
static void rename_for_caller(int signal, siginfo_t *call, void *context) {
  mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
#ifdef __x86_64__
  greg_t *all = machine->gregs, *result = &all[REG_RAX];
  long given[] = {all[REG_RDI], all[REG_RSI], all[REG_RDX], all[REG_R10], all[REG_R8]};
#else
  unsigned long long *given = machine->regs, *result = machine->regs;
#endif
  int error = errno, flags = call->si_syscall == SYS_renameat2 ? given[4] : 0;
  bool has_folders = call->si_syscall == SYS_renameat2 || call->si_syscall == SYS_renameat;
  int failed = has_folders
                   ? rename_entry(given[0], (char *)given[1], given[2], (char *)given[3], flags)
                   : rename_entry(AT_FDCWD, (char *)given[0], AT_FDCWD, (char *)given[1], 0);
  *result = failed ? -errno : 0;
  errno = error;
}

__attribute__((constructor)) static void handle_traps(void) {
  sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = rename_for_caller, .sa_flags = SA_SIGINFO},
            NULL);
}

// Listing: a real folder's entries that are not shadowed, and then its copy's that are

#define MOST_LISTINGS 1024
typedef struct {
  DIR *real, *copy;
  char *path;
} Listing;
static Listing listings[MOST_LISTINGS];
static int open_listings;

static Listing *listing_of(DIR *real) {
  if (!__atomic_load_n(&open_listings, __ATOMIC_RELAXED)) return NULL;
  for (int nth = 0; nth < MOST_LISTINGS; nth++)
    if (listings[nth].real == real) return &listings[nth];
  return NULL;
}

static DIR *merged(DIR *real) {
  char path[PATH_MAX], copy[PATH_MAX];
  if (!real || !has_changed_entries(dirfd(real)) || path_of_descriptor(dirfd(real), path))
    return real;
  if (strip_copy_prefix(path) || own_file(copy, "copy", path)) return real;
  for (Listing *each = listings; each < listings + MOST_LISTINGS; each++) {
    if (!__sync_bool_compare_and_swap(&each->real, NULL, real)) continue;
    each->copy = NEXT(opendir)(copy);
    each->path = strdup(path[1] ? path : "");
    __sync_add_and_fetch(&open_listings, 1);
    break;
  }
  return real;
}

DIR *opendir(const char *path) {
  Entry entry;
  return (path = path_to_read(AT_FDCWD, path, true, &entry)) ? merged(NEXT(opendir)(path)) : NULL;
}

DIR *fdopendir(int dir) { return merged(NEXT(fdopendir)(dir)); }

static struct dirent *next_in(const Listing *listing, DIR *layer, bool wants_shadowed) {
  char path[PATH_MAX + NAME_MAX + 1];
  for (struct dirent *child; layer && (child = NEXT(readdir)(layer));) {
    int error = errno;  // by which the caller tells the end from a failure
    snprintf(path, sizeof path, "%s/%s", listing->path, child->d_name);
    bool is_wanted = is_shadowed(path) == wants_shadowed;
    errno = error;
    if (is_wanted) return child;
  }
  return NULL;
}

struct dirent *readdir(DIR *real) {
  Listing *listing = listing_of(real);
  if (!listing) return NEXT(readdir)(real);
  return next_in(listing, real, false) ?: next_in(listing, listing->copy, true);
}
ALIAS64(readdir);

void rewinddir(DIR *real) {
  Listing *listing = listing_of(real);
  if (listing && listing->copy) NEXT(rewinddir)(listing->copy);
  NEXT(rewinddir)(real);
}

int closedir(DIR *real) {
  Listing *listing = listing_of(real);
  if (listing) {
    if (listing->copy) NEXT(closedir)(listing->copy);
    free(listing->path);
    __sync_sub_and_fetch(&open_listings, 1);
    __atomic_store_n(&listing->real, NULL, __ATOMIC_RELEASE);
  }
  return NEXT(closedir)(real);
}

// Shared memory and sockets

// torch makes one for each tensor that it sends, and the guardian knows those by their names.
static bool is_torchs(const char *name) { return !strncmp(name, "/torch_", 7); }

int shm_open(const char *name, int flags, mode_t mode) {
  if (flags & O_CREAT && !is_torchs(name)) note_shared("", name, true);
  return NEXT(shm_open)(name, flags, mode);
}

int shm_unlink(const char *name) {
  if (NEXT(shm_unlink)(name)) return -1;
  if (!is_torchs(name)) note_shared("", name, false);
  return 0;
}

sem_t *sem_open(const char *name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  unsigned mode = va_arg(rest, unsigned), value = va_arg(rest, unsigned);
  va_end(rest);
  if (flags & O_CREAT) note_shared("sem.", name, true);
  return NEXT(sem_open)(name, flags, mode, value);
}

int sem_unlink(const char *name) {
  return NEXT(sem_unlink)(name) ?: (note_shared("sem.", name, false), 0);
}

// A socket's address is short, so one in the private copy goes by a descriptor of its folder.
static int call_at(__typeof__(&bind) call, int socket, const struct sockaddr *address,
                   socklen_t size, bool creates) {
  Entry entry;
  struct sockaddr_un own = {0};
  if (address && address->sa_family == AF_UNIX && size <= sizeof own) memcpy(&own, address, size);
  bool is_file = *own.sun_path && !own.sun_path[sizeof own.sun_path - 1];
  const char *path = !is_file  ? NULL
                     : creates ? path_to_create(AT_FDCWD, own.sun_path, &entry)
                               : path_to_read(AT_FDCWD, own.sun_path, true, &entry);
  if (!path || entry.layer == DIRECT || entry.layer == REAL) return call(socket, address, size);
  char *name = strrchr(entry.actual, '/');
  *name++ = 0;
  int folder = NEXT(openat)(AT_FDCWD, entry.actual, O_PATH | O_CLOEXEC), room = sizeof own.sun_path;
  int failed = snprintf(own.sun_path, room, "/proc/self/fd/%d/%s", folder, name) < room
                   ? call(socket, (struct sockaddr *)&own, sizeof own)
                   : FAIL(ENAMETOOLONG);
  return close(folder) ?: failed;
}

int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  return call_at(NEXT(bind), socket, address.__sockaddr__, size, true);
}

int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  return call_at(NEXT(connect), socket, address.__sockaddr__, size, false);
}

// Running code

// A name without a slash is searched for. A failure is left for the next function to report.
static const char *path_to_run(const char *path, Entry *entry) {
  if (!path || !strchr(path, '/') || !may_be_shadowed(AT_FDCWD, path)) return path;
  return resolve(AT_FDCWD, path, true, entry) || entry->layer == REAL || entry->layer == DIRECT
             ? path
             : entry->actual;
}

// It must end in a tail call, since dlopen finds a library by the search path of its caller.
void *dlopen(const char *path, int flags) {
  static __thread Entry entry;
  return NEXT(dlopen)(path_to_run(path, &entry), flags);
}

static size_t count_of(char *const *variables) {
  size_t count = 0;
  while (variables && variables[count]) count++;
  return count;
}

// Keeps this library in LD_PRELOAD, which scripts often set for an allocator.
static char *const *preloading(char *const *variables, char **kept, char *preload, size_t room) {
  const char *others = "";
  size_t count = 0;
  for (char *const *each = variables; each && *each; each++)
    if (strncmp(*each, "LD_PRELOAD=", 11))
      kept[count++] = *each;
    else
      others = *each + 11;
  if (strstr(others, library)) return variables;
  snprintf(preload, room, "LD_PRELOAD=%s%s%s", library, *others ? ":" : "", others);
  kept[count++] = preload;
  kept[count] = NULL;
  return kept;
}

// It allocates nothing, since it may run between vfork and exec.
#define RUNS(name, parameters, arguments)                             \
  int name parameters {                                               \
    Entry entry;                                                      \
    char *kept[count_of(variables) + 2], preload[2 * PATH_MAX];       \
    variables = preloading(variables, kept, preload, sizeof preload); \
    path = path_to_run(path, &entry);                                 \
    return NEXT(name) arguments;                                      \
  }
#define EXECUTES(name)                                                         \
  RUNS(name, (const char *path, char *const words[], char *const variables[]), \
       (path, words, variables))
#define SPAWNS(name)                                                                     \
  RUNS(name,                                                                             \
       (pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,        \
        const posix_spawnattr_t *options, char *const words[], char *const variables[]), \
       (pid, path, actions, options, words, variables))

EXECUTES(execve);
EXECUTES(execvpe);
SPAWNS(posix_spawn);
SPAWNS(posix_spawnp);
int execv(const char *path, char *const words[]) { return execve(path, words, environ); }
int execvp(const char *path, char *const words[]) { return execvpe(path, words, environ); }
