package org.example.paging;

/** One model and one conversation for the life of the process. Failures are IllegalStateExceptions. */
public final class Engine {
    static {
        System.loadLibrary("paging_jni");
    }

    private Engine() {}

    /** Loads a GGUF model. Evicted KV goes to {@code cacheDir}. Not for the UI thread. */
    public static native void open(String model, String cacheDir);

    /** The same for an {@code AssetFileDescriptor}, which may be closed afterwards. A negative length is unknown. */
    public static native void openDescriptor(int descriptor, long offset, long length, String cacheDir);

    /** Appends text to the conversation and continues it. Not for the UI thread. */
    public static native String complete(String text, int maxTokens);

    /** Forgets the conversation. Not for the UI thread. */
    public static native void clear();

    /** The memory that the model and the conversation hold now. */
    public static native long residentBytes();

    /** For {@code ComponentCallbacks2.onTrimMemory}. Returns at once. */
    public static native void onTrimMemory(int level);

    /** For the process's {@code ON_STOP}: starts giving memory back, and returns at once. */
    public static native void onBackground();

    /** For the process's {@code ON_START}: starts restoring, and returns at once. */
    public static native void onForeground();
}
