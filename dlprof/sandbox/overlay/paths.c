// Finds where a path leads: to the user's file, to its private copy, or to nothing.

#include "overlay.h"

#include <sys/mman.h>

#define MOST_TURNS 256  // links and ".." in one path

char library[PATH_MAX];
static char folder[PATH_MAX], copy[PATH_MAX];
static const char *writable;
static size_t writable_bytes, names_bytes;
static unsigned char *names;  // NULL while the overlay is off
static bool is_cwd_private;
static unsigned folder_changes;  // of the working directory

static int look_at(const char *path, struct stat *status, int flags) {
  return syscall(SYS_newfstatat, AT_FDCWD, path, status, flags);
}

static int join(char *joined, const char *a, const char *b, const char *c) {
  if (strlen(a) + strlen(b) + strlen(c) >= PATH_MAX) return FAIL(ENAMETOOLONG);
  strcpy(stpcpy(stpcpy(joined, a), b), c);
  return 0;
}

int own_file(char *file, const char *name, const char *path) {
  return join(file, folder, name, path);
}

static void *map_file(const char *name, size_t *size) {
  char file[PATH_MAX];
  int descriptor = own_file(file, name, "") ?: syscall(SYS_openat, AT_FDCWD, file, O_RDWR);
  if (descriptor < 0) return NULL;
  *size = lseek(descriptor, 0, SEEK_END);
  void *bytes = mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  return bytes == MAP_FAILED ? NULL : bytes;
}

// Turns the overlay on, given this library's link in a trial's folder.
void dlprof_start_overlay(const char *link) {
  strcpy(library, link);
  strcpy(folder, link);
  strrchr(folder, '/')[1] = 0;
  own_file(copy, "copy", "");
  writable = map_file("writable", &writable_bytes);
  names = writable ? map_file("names", &names_bytes) : NULL;
  note_working_directory();
}

__attribute__((constructor)) static void start(void) {
  Dl_info own;
  if (dladdr(start, &own) && own.dli_fname[0] == '/') dlprof_start_overlay(own.dli_fname);
  errno = 0;
}

// FNV-1a.
#define EMPTY_HASH 0xcbf29ce484222325
static uint64_t with_letter(uint64_t hash, unsigned char letter) {
  return (hash ^ letter) * 0x100000001b3;
}

static uint64_t hash_of(const char *text, size_t length) {
  uint64_t hash = EMPTY_HASH;
  while (length--) hash = with_letter(hash, *text++);
  return hash;
}

static size_t bit_of(uint64_t hash, ino_t parent) {
  return ((hash + parent) * 0x9e3779b97f4a7c15 >> 32) & (8 * names_bytes - 1);
}

static bool has_bit(size_t bit) {
  return __atomic_load_n(&names[bit / 8], __ATOMIC_ACQUIRE) >> bit % 8 & 1;
}

static void set_bit(size_t bit) {
  __atomic_fetch_or(&names[bit / 8], 1 << bit % 8, __ATOMIC_RELEASE);
}

// From now on, a path with this name in this folder is resolved before it is read.
void add_name(const Entry *entry) {
  if (!names || !entry->real_parent) return;
  const char *name = strrchr(entry->path, '/') + 1;
  uint64_t hash = hash_of(name, strlen(name));
  set_bit(bit_of(0, entry->real_parent));
  set_bit(bit_of(hash, entry->real_parent));
  set_bit(bit_of(hash, 0));
}

// Returns the inode of the folder that `path` begins with, or 0. Every sample asks for the same
// one if a folder of the data has the name of a private one, such as `train`.
static ino_t folder_before(const char *path, size_t length) {
  static __thread struct {
    uint64_t key;
    ino_t inode;
  } last;
  uint64_t key = hash_of(path, length) ^ (uint64_t)folder_changes << 40;
  if (last.inode && last.key == key) return last.inode;
  char parent[PATH_MAX];
  struct stat status;
  if (length + 2 > PATH_MAX) return 0;
  strcpy(mempcpy(parent, path, length), ".");
  last.key = key;
  return last.inode = look_at(parent, &status, 0) ? 0 : status.st_ino;
}

// Every read asks this, so it makes no system call unless one of the path's names has been added.
bool may_be_shadowed(int dir, const char *path) {
  if (!names || !path || !*path) return false;
  if (*path != '/' && (dir != AT_FDCWD || is_cwd_private)) return true;
  for (const char *name = path, *end; *name; name = end + (*end == '/')) {
    uint64_t hash = EMPTY_HASH;
    for (end = name; *end && *end != '/'; end++) hash = with_letter(hash, *end);
    if (!has_bit(bit_of(hash, 0))) continue;
    ino_t parent = folder_before(path, name - path);
    if (!parent || has_bit(bit_of(hash, parent))) return true;
  }
  return false;
}

bool has_changed_entries(int dir) {
  struct stat status;
  return names && !syscall(SYS_fstat, dir, &status) && has_bit(bit_of(0, status.st_ino));
}

static char *file_of_mark(char *file, char kind, const char *path) {
  char name[18] = {kind};
  uint64_t hash = hash_of(path, strlen(path));
  for (int digit = 1; digit <= 16; digit++, hash >>= 4) name[digit] = 'a' + (hash & 15);
  own_file(file, "marks/", name);
  return file;
}

int mark(char kind, const char *path) {
  char file[PATH_MAX];
  int failed = syscall(SYS_symlinkat, path, AT_FDCWD, file_of_mark(file, kind, path));
  return failed && errno != EEXIST ? -1 : 0;
}

void unmark(char kind, const char *path) {
  char file[PATH_MAX];
  syscall(SYS_unlinkat, AT_FDCWD, file_of_mark(file, kind, path), 0);
}

bool is_shadowed(const char *path) {
  char file[PATH_MAX];
  struct stat status;
  const char *name = strrchr(path, '/') + 1;
  return has_bit(bit_of(hash_of(name, strlen(name)), 0)) &&
         !look_at(file_of_mark(file, SHADOWED, path), &status, AT_SYMLINK_NOFOLLOW);
}

static bool is_within(const char *path, const char *root) {
  size_t length = strcmp(root, "/") ? strlen(root) : 0;
  return !strncmp(path, root, length) && (path[length] == '/' || !path[length]);
}

bool strip_copy_prefix(char *path) {
  if (!names || !is_within(path, copy)) return false;
  const char *rest = path[strlen(copy)] ? path + strlen(copy) : "/";
  memmove(path, rest, strlen(rest) + 1);
  return true;
}

void note_working_directory(void) {
  char path[PATH_MAX];
  folder_changes++;
  is_cwd_private = syscall(SYS_getcwd, path, PATH_MAX) > 0 && strip_copy_prefix(path);
}

int path_of_descriptor(int descriptor, char *path) {
  if (descriptor == AT_FDCWD) return syscall(SYS_getcwd, path, PATH_MAX) > 0 ? 0 : -1;
  char link[32];
  snprintf(link, sizeof link, "/proc/thread-self/fd/%d", descriptor);
  long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
  if (length < 0) return FAIL(EBADF);
  path[length] = 0;
  return 0;
}

#define FOR_EACH_WRITABLE(root) \
  for (const char *root = writable; root < writable + writable_bytes; root += strlen(root) + 1)

bool is_writable_root(const char *path) {
  FOR_EACH_WRITABLE (root)
    if (!strcmp(path, root)) return true;
  return false;
}

// What was in /dev/shm before the trial is the user's, such as a dataset that they put there.
static bool is_own_shared_memory(const Entry *entry) {
  char top[PATH_MAX], file[PATH_MAX];
  struct stat status;
  strcpy(top, entry->path);
  *strchrnul(top + strlen(SHM), '/') = 0;
  return look_at(top, &status, AT_SYMLINK_NOFOLLOW) ||
         (!own_file(file, "shm/", top + strlen(SHM)) && !look_at(file, &status, 0));
}

// A writable folder's own name is in its parent, which is not writable.
static bool is_direct(const Entry *entry) {
  FOR_EACH_WRITABLE (root)
    if (is_within(entry->path, root) &&
        (strcmp(entry->path, root) || !S_ISDIR(entry->status.st_mode)))
      return true;
  return !strncmp(entry->path, SHM, strlen(SHM)) && is_own_shared_memory(entry);
}

// Their links lead to pipes and open files, which only the kernel can follow.
static bool is_the_kernels(const char *path) {
  return is_within(path, "/proc") || (!strncmp(path, "/dev/", 5) && !is_within(path, "/dev/shm"));
}

// Moves `entry` from a folder to one of its names.
static int descend(Entry *entry, const char *name, size_t length) {
  if (!S_ISDIR(entry->status.st_mode)) return FAIL(entry->status.st_mode ? ENOTDIR : ENOENT);
  if (strlen(entry->path) + length + 2 > PATH_MAX) return FAIL(ENAMETOOLONG);
  strncat(strcat(entry->path, "/"), name, length);
  entry->real_parent = entry->layer == REAL ? entry->status.st_ino : 0;
  if (entry->layer == REAL && is_shadowed(entry->path)) entry->layer = PRIVATE;
  if (join(entry->actual, entry->layer == REAL ? "" : copy, entry->path, "")) return -1;
  if (!look_at(entry->actual, &entry->status, AT_SYMLINK_NOFOLLOW)) return 0;
  entry->status.st_mode = 0;
  return errno == ENOENT ? 0 : -1;
}

// Walks an absolute path. At a link or "..", it writes the path that they stand for, and returns 1.
static int walk(char *path, bool follows, Entry *entry) {
  *entry->path = 0;
  strcpy(entry->actual, "/");
  entry->layer = REAL;
  if (look_at("/", &entry->status, 0)) return -1;
  for (char *name = path, *rest; *name; name = rest + (*rest == '/')) {
    rest = strchrnul(name, '/');
    size_t length = rest - name;
    if (length <= 1 && !strncmp(name, ".", length)) {
      if (entry->status.st_mode && !S_ISDIR(entry->status.st_mode)) return FAIL(ENOTDIR);
      continue;
    }
    char target[PATH_MAX] = "", turned[PATH_MAX];
    if (length != 2 || strncmp(name, "..", 2)) {
      if (descend(entry, name, length)) return -1;
      if (is_the_kernels(entry->path)) {
        entry->layer = DIRECT;
        return join(entry->actual, entry->path, rest, "")
                   ?: join(entry->path, entry->actual, "", "");
      }
      if (!S_ISLNK(entry->status.st_mode) || !(follows || *rest)) continue;
      if (syscall(SYS_readlinkat, AT_FDCWD, entry->actual, target + 1, PATH_MAX - 2) < 0) return -1;
      *target = '/';
      if (!*rest) add_name(entry);  // its file may be about to change, and be read by this name
    } else if (!S_ISDIR(entry->status.st_mode)) {
      return FAIL(ENOENT);
    }
    *(target[1] == '/' ? entry->path : strrchr(entry->path, '/') ?: entry->path) = 0;
    if (join(turned, entry->path, target + (target[1] == '/'), rest)) return -1;
    strcpy(path, turned);
    return 1;
  }
  if (!*entry->path) strcpy(entry->path, "/");
  return 0;
}

// Fails as the kernel would, except that the last name may be missing.
int resolve(int dir, const char *path, bool follows, Entry *entry) {
  char absolute[PATH_MAX], base[PATH_MAX] = "";
  entry->real_parent = entry->status.st_mode = *entry->path = 0;
  if (!path) return FAIL(EFAULT);
  if (!names || !*path) {
    entry->layer = DIRECT;
    return join(entry->actual, path, "", "");
  }
  if (*path != '/' && path_of_descriptor(dir, base)) return -1;
  if (join(absolute, base, *base ? "/" : "", path)) return -1;
  int turned = 1;
  for (int turns = 0; turned > 0; turns++) {
    strip_copy_prefix(absolute);
    turned = turns < MOST_TURNS ? walk(absolute, follows, entry) : FAIL(ELOOP);
  }
  if (turned < 0) return -1;
  if (entry->layer == REAL && is_direct(entry)) entry->layer = DIRECT;
  if (entry->layer == DIRECT || entry->status.st_mode) return 0;
  entry->layer = MISSING;
  return join(entry->actual, copy, entry->path, "");
}

// Returns the path to give the kernel, or NULL with errno set.
const char *path_to_read(int dir, const char *path, bool follows, Entry *entry) {
  entry->layer = DIRECT;
  if (!may_be_shadowed(dir, path)) return path;
  if (resolve(dir, path, follows, entry)) return NULL;
  return entry->layer == MISSING ? (errno = ENOENT, NULL) : entry->actual;
}
