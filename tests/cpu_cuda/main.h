// Runs one launch. Standard input: a Request, the arena, the table and the kernel's last argument.
// Standard output: the arena afterwards. The generated program defines `launchers`.
struct Request {
  long long kernel, across, down, width, height, shared_bytes, cluster, counters, backwards;
  long long arena_bytes, table_bytes, shape_bytes;
  struct {
    long long first, begin, end;
  } x, y, z;  // offsets in the arena; z replaces an empty table
};

using Launcher = void (*)(const char*, char*, const void*, const char*, size_t);

static unsigned* counters;

template <class Shape, class... Counters>
void bind(void (*kernel)(const char*, char*, const void*, Shape, Counters...), const char* x, char* y,
          const void* table, const char* bytes, size_t size) {
  shim::require(size == sizeof(Shape),
                "the planner and the kernel disagree on the argument's size");
  Shape shape;
  memcpy(&shape, bytes, size);
  shim::kernel = [=] { kernel(x, y, table, shape, (Counters)counters...); };
}

template <auto KERNEL>
void launcher(const char* x, char* y, const void* table, const char* bytes, size_t size) {
  bind(KERNEL, x, y, table, bytes, size);
}

extern const Launcher launchers[];

static char* read_bytes(size_t size) {
  char* bytes = (char*)malloc(size);
  shim::require(fread(bytes, 1, size, stdin) == size, "the request is cut short");
  return bytes;
}

constexpr int WAITING_BLOCKS = 8;  // that run together, in a kernel with counters

int main() {
  const Request r = *(Request*)read_bytes(sizeof(Request));
  char* arena = read_bytes(r.arena_bytes);
  const char* table = r.table_bytes ? read_bytes(r.table_bytes) : arena + r.z.first;
  counters = (unsigned*)calloc(r.counters, sizeof(unsigned));
  launchers[r.kernel](arena + r.x.first, arena + r.y.first, table, read_bytes(r.shape_bytes),
                      r.shape_bytes);
  ASAN_POISON_MEMORY_REGION(arena, r.arena_bytes);
  for (auto array : {r.x, r.y, r.z})
    ASAN_UNPOISON_MEMORY_REGION(arena + array.begin, array.end - array.begin);
  shim::launch({(unsigned)r.across, (unsigned)r.down}, {(unsigned)r.width, (unsigned)r.height},
               r.shared_bytes, r.counters ? WAITING_BLOCKS : r.cluster, r.backwards);
  ASAN_UNPOISON_MEMORY_REGION(arena, r.arena_bytes);
  fwrite(arena, 1, r.arena_bytes, stdout);
}
