// Makes each change in the private copy, and fails where the real one would have failed.

#include "overlay.h"

#include <ftw.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/statfs.h>

// Makes a system call that the seccomp filter allows only with its mark as the sixth argument.
long checked_call(long number, long a, long b, long c, long d, long e) {
  long result = syscall(number, a, b, c, d, e, (long)CHECKED_MARK);
  syscall(SYS_getpid, 0L, 0L, 0L, 0L, 0L, 0L);  // or the mark would stay in its register
  return result;
}

static int open_actual(const char *actual, int flags, mode_t mode) {
  return syscall(SYS_openat, AT_FDCWD, actual, flags | O_CLOEXEC, mode);
}

static int unlink_actual(int dir, const char *actual, int flags) {
  return syscall(SYS_unlinkat, dir, actual, flags);
}

// The guardian removes from /dev/shm the names that are noted when the trial ends.
void note_shared(const char *prefix, const char *name, bool is_added) {
  char whole[PATH_MAX], note[PATH_MAX];
  snprintf(whole, sizeof whole, SHM "%s%s", prefix, name + strspn(name, "/"));
  name = whole + strlen(SHM);
  if (!*library || strchr(name, '/') || own_file(note, "shm/", name)) return;
  if (!is_added)
    unlink_actual(AT_FDCWD, note, 0);
  else if (syscall(SYS_faccessat, AT_FDCWD, whole, F_OK))
    syscall(SYS_mknodat, AT_FDCWD, note, S_IFREG | 0600, 0);
}

static void note_if_shared(const Entry *entry, bool is_added) {
  if (!strncmp(entry->path, SHM, strlen(SHM))) note_shared("", entry->path + strlen(SHM), is_added);
}

// Makes the folders of the private copy that lead to `actual`.
static int make_parents(char *actual) {
  char *slash = strrchr(actual, '/');
  *slash = 0;
  int failed = syscall(SYS_mkdirat, AT_FDCWD, actual, 0700) && errno != EEXIST;
  if (failed && errno == ENOENT && !make_parents(actual))
    failed = syscall(SYS_mkdirat, AT_FDCWD, actual, 0700) && errno != EEXIST;
  *slash = '/';
  return -failed;
}

static int require_writable_parent(const Entry *entry) {
  if (!entry->real_parent) return 0;
  char parent[PATH_MAX];
  strrchr(strcpy(parent, entry->path), '/')[1] = 0;
  return syscall(SYS_faccessat, AT_FDCWD, parent, W_OK);
}

static int point_at_copy(Entry *entry) {
  return own_file(entry->actual, "copy", entry->path) ?: make_parents(entry->actual);
}

static int shadow(Entry *entry) {
  if (!entry->real_parent) return 0;
  add_name(entry);
  return mark(SHADOWED, entry->path);
}

// Makes ready for something new at `entry->actual`.
static int claim(Entry *entry) {
  if (entry->layer == DIRECT) return note_if_shared(entry, true), 0;
  return require_writable_parent(entry) ?: point_at_copy(entry) ?: shadow(entry);
}

// A dataset that is opened for writing must not fill the disk.
static int require_room(const char *source, int copy, off_t size) {
  struct statfs disk;
  if (syscall(SYS_fstatfs, copy, &disk) || (uint64_t)size <= disk.f_bavail * disk.f_bsize / 2)
    return 0;
  dprintf(2,
          "dlprof: there is no room for a private copy of %s. Open it for reading only, point "
          "TMPDIR at a larger disk, or allow real writes with --writable %s\n",
          source, source);
  return FAIL(ENOSPC);
}

static int copy_file(const Entry *source, const char *to, bool has_contents) {
  const struct stat *status = &source->status;
  int from = has_contents ? open_actual(source->actual, O_RDONLY, 0) : 0;
  if (from < 0) return -1;
  int copy = open_actual(to, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  long sent = copy < 0 ? -1 : 0;
  if (has_contents && !sent && !(sent = require_room(source->path, copy, status->st_size)))
    while ((sent = sendfile(copy, from, NULL, 1 << 30)) > 0) continue;
  int error = errno;
  if (!sent) {
    CHECKED(SYS_fchmod, copy, status->st_mode, 0, 0, 0);
    CHECKED(SYS_utimensat, copy, NULL, ((struct timespec[]){status->st_atim, status->st_mtim}), 0,
            0);
  }
  if (copy >= 0) close(copy);
  if (has_contents) close(from);
  return sent ? FAIL(error) : 0;
}

// Puts a private copy in the place of a real file. Several ranks may want that at once.
static int copy_up(Entry *entry, bool has_contents) {
  char to[PATH_MAX];
  int lock = own_file(to, "names", "") ?: open_actual(to, O_RDWR, 0);
  if (lock < 0) return -1;
  while (flock(lock, LOCK_EX) && errno == EINTR) continue;
  int failed = own_file(to, "copy", entry->path) ?: make_parents(to);
  if (!failed && !is_shadowed(entry->path))
    failed = copy_file(entry, to, has_contents) ?: shadow(entry);
  if (!failed && has_contents) mark(COPIED, entry->path);
  int error = errno;
  flock(lock, LOCK_UN);
  close(lock);
  strcpy(entry->actual, to);
  return failed ? FAIL(error) : 0;
}

const char *path_to_open(int dir, const char *path, int flags, Entry *entry) {
  bool is_new = (flags & O_CREAT) && (flags & O_EXCL), follows = !is_new && !(flags & O_NOFOLLOW);
  bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC);
  if (!writes && !(flags & O_CREAT)) {
    path = path_to_read(dir, path, follows, entry);
    if (path && entry->layer == PRIVATE) mark(READ_BACK, entry->path);
    return path;
  }
  if (resolve(dir, path, follows, entry)) return NULL;
  int failed = 0;
  if (!entry->status.st_mode && (flags & O_CREAT))
    failed = claim(entry);
  else if (entry->layer == REAL && (flags & O_TMPFILE) == O_TMPFILE)
    failed = own_file(entry->actual, "copy", "");
  else if (entry->layer == REAL && S_ISREG(entry->status.st_mode) && writes && !is_new)
    failed =
        syscall(SYS_faccessat, AT_FDCWD, entry->path, W_OK) ?: copy_up(entry, !(flags & O_TRUNC));
  return failed ? NULL : entry->actual;
}

const char *path_to_create(int dir, const char *path, Entry *entry) {
  if (resolve(dir, path, false, entry)) return NULL;
  return (entry->status.st_mode ? FAIL(EEXIST) : claim(entry)) ? NULL : entry->actual;
}

int make_folder(int dir, const char *path, mode_t mode) {
  Entry entry;
  if (!(path = path_to_create(dir, path, &entry))) return -1;
  if (entry.layer != MISSING || !entry.real_parent || !is_writable_root(entry.path))
    return NEXT(mkdirat)(dir, path, mode);
  unmark(SHADOWED, entry.path);  // the script has cleared a writable folder, which is still there
  return 0;
}

static bool is_child(const char *name) { return strcmp(name, ".") && strcmp(name, ".."); }

static int require_empty(const Entry *folder) {
  DIR *listing = opendir(folder->path);
  if (!listing) return -1;
  struct dirent *child;
  while ((child = readdir(listing)) && !is_child(child->d_name)) continue;
  closedir(listing);
  return child ? FAIL(ENOTEMPTY) : 0;
}

static int discard_one(const char *actual, const struct stat *status, int kind, struct FTW *where) {
  return unlink_actual(AT_FDCWD, actual, kind == FTW_DP ? AT_REMOVEDIR : 0);
}

// Takes the entry away, with all that is below it.
static int discard(Entry *entry) {
  if (entry->layer == REAL && (point_at_copy(entry) || shadow(entry))) return -1;
  return nftw(entry->actual, discard_one, 16, FTW_DEPTH | FTW_PHYS) && errno != ENOENT ? -1 : 0;
}

static int require_removable(const Entry *entry, bool as_a_folder) {
  if (S_ISDIR(entry->status.st_mode) != as_a_folder) return FAIL(as_a_folder ? ENOTDIR : EISDIR);
  return require_writable_parent(entry) ?: as_a_folder ? require_empty(entry) : 0;
}

int remove_entry(int dir, const char *path, int flags) {
  Entry entry;
  if (resolve(dir, path, false, &entry)) return -1;
  if (entry.layer == REAL)
    return require_removable(&entry, flags & AT_REMOVEDIR) ?: discard(&entry);
  if (NEXT(unlinkat)(dir, entry.actual, flags)) return -1;
  return note_if_shared(&entry, false), 0;
}

// `to` is an actual path, where nothing is yet.
static int copy_tree(const Entry *source, const char *to) {
  char path[PATH_MAX] = "";
  if (S_ISREG(source->status.st_mode)) return copy_file(source, to, true);
  if (S_ISLNK(source->status.st_mode))
    return NEXT(readlink)(source->actual, path, PATH_MAX - 1) < 0
               ? -1
               : NEXT(symlinkat)(path, AT_FDCWD, to);
  DIR *listing =
      NEXT(mkdirat)(AT_FDCWD, to, source->status.st_mode | 0700) ? NULL : opendir(source->path);
  if (!listing) return -1;
  int failed = 0;
  Entry child;
  for (struct dirent *each; !failed && (each = readdir(listing));) {
    if (!is_child(each->d_name)) continue;
    if (snprintf(path, PATH_MAX, "%s/%s", to, each->d_name) >= PATH_MAX)
      failed = FAIL(ENAMETOOLONG);
    failed = failed ?: resolve(dirfd(listing), each->d_name, false, &child) ?: copy_tree(&child, path);
  }
  closedir(listing);
  return failed;
}

int rename_entry(int from_dir, const char *from, int to_dir, const char *to, unsigned flags) {
  Entry source, target;
  if (resolve(from_dir, from, false, &source) || resolve(to_dir, to, false, &target)) return -1;
  if (source.layer == DIRECT && target.layer == DIRECT)
    return claim(&target)
               ?: CHECKED(SYS_renameat2, from_dir, source.actual, to_dir, target.actual, flags);
  size_t length = strlen(source.path);
  if (!source.status.st_mode) return FAIL(ENOENT);
  if (flags && target.status.st_mode) return FAIL(flags == RENAME_NOREPLACE ? EEXIST : EINVAL);
  if (!strncmp(source.path, target.path, length) && strchr("/", target.path[length]))
    return target.path[length] ? FAIL(EINVAL) : 0;
  if (require_writable_parent(&source)) return -1;
  if (target.status.st_mode && require_removable(&target, S_ISDIR(source.status.st_mode)))
    return -1;
  if (claim(&target)) return -1;
  if (source.layer != REAL) {
    // Before Linux 5.19, Landlock lets nothing move to another folder.
    int failed = CHECKED(SYS_renameat2, AT_FDCWD, source.actual, AT_FDCWD, target.actual, 0);
    if (!failed || errno != EXDEV) return failed;
  }
  return discard(&target) ?: copy_tree(&source, target.actual) ?: discard(&source);
}

int link_entry(int from_dir, const char *from, int to_dir, const char *to, int flags) {
  Entry source, target;
  if (resolve(from_dir, from, flags & AT_SYMLINK_FOLLOW, &source)) return -1;
  if (!(to = path_to_create(to_dir, to, &target))) return -1;
  int failed =
      source.layer == REAL ? FAIL(EXDEV) : NEXT(linkat)(from_dir, source.actual, to_dir, to, flags);
  return failed && errno == EXDEV && S_ISREG(source.status.st_mode) ? copy_tree(&source, to)
                                                                    : failed;
}

// Whether a descriptor is of one of the user's own files, whose mode and times stay as they are.
static bool is_real(int descriptor) {
  char path[PATH_MAX];
  Entry entry;
  if (path_of_descriptor(descriptor, path) || *path != '/' || strip_copy_prefix(path)) return false;
  return resolve(AT_FDCWD, path, false, &entry) || entry.layer != DIRECT;
}

int change_mode(int dir, const char *path, mode_t mode, int flags) {
  Entry entry;
  if (!path) return is_real(dir) ? 0 : CHECKED(SYS_fchmod, dir, mode, 0, 0, 0);
  if (resolve(dir, path, !(flags & AT_SYMLINK_NOFOLLOW), &entry)) return -1;
  mode_t own = entry.status.st_mode;
  if (S_ISLNK(own)) return FAIL(ENOTSUP);
  if (entry.layer == REAL && !(S_ISREG(own) && mode & ~own & S_IXUSR)) return 0;
  if (entry.layer == REAL && copy_up(&entry, true)) return -1;  // the script is about to run it
  return !strncmp(entry.actual, "/proc/", 6) ? 0
                                             : CHECKED(SYS_fchmodat, dir, entry.actual, mode, 0, 0);
}

int change_times(int dir, const char *path, const struct timespec *times, int flags) {
  Entry entry;
  if (!path) return is_real(dir) ? 0 : CHECKED(SYS_utimensat, dir, NULL, times, 0, 0);
  if (resolve(dir, path, !(flags & AT_SYMLINK_NOFOLLOW), &entry)) return -1;
  if (entry.layer == REAL || !*path || !strncmp(entry.actual, "/proc/", 6)) return 0;
  return CHECKED(SYS_utimensat, dir, entry.actual, times, flags, 0);
}
