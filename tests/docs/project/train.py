import time

import my

if __name__ == "__main__":
    for _ in range(3):
        for _batch in my.make_loader(my.Data("small")):
            time.sleep(0.005)
