// Calls the program's cdylib, as an app calls its native library.
int pages(void);

int main(void) {
    return pages();
}
