package org.example.paging;

import java.util.function.BooleanSupplier;

/** Plays an app's lifecycle on a desktop JVM, and fails if the conversation changes. */
public final class Desktop {
    private static final int TRIM_MEMORY_UI_HIDDEN = 20;
    private static final int TRIM_MEMORY_BACKGROUND = 40;
    private static final String STORY = "My cat is called Pixel, and my dog is called Biscuit. One day";
    private static final String QUESTION = "\nThe name of my cat is";

    public static void main(String[] args) throws InterruptedException {
        Engine.onTrimMemory(TRIM_MEMORY_BACKGROUND);
        try {
            Engine.open(args[0] + ".absent", args[1]);
            throw new AssertionError("a missing model was opened");
        } catch (IllegalStateException expected) {
            System.out.println("a missing model: " + expected.getMessage());
        }

        // Java tells no descriptor's number but those of the standard streams, so the model comes as the input.
        Engine.openDescriptor(0, 0, -1, args[1]);
        Engine.complete(STORY, 4);
        String expected = Engine.complete(QUESTION, 4);
        long whole = Engine.residentBytes();
        System.out.printf("never evicted: %d MiB, \"%s\"%n", whole >> 20, expected);

        leaveAndReturn("onBackground", Engine::onBackground, whole, expected);
        leaveAndReturn("UI_HIDDEN", () -> Engine.onTrimMemory(TRIM_MEMORY_UI_HIDDEN), whole, expected);
        leaveAndReturn("BACKGROUND", () -> Engine.onTrimMemory(TRIM_MEMORY_BACKGROUND), whole, expected);
    }

    private static void leaveAndReturn(String name, Runnable leave, long whole, String expected)
            throws InterruptedException {
        Engine.clear();
        Engine.complete(STORY, 4);
        leave.run();
        await("the eviction", () -> Engine.residentBytes() < whole / 20);
        long left = Engine.residentBytes();

        Engine.onForeground();
        await("the restore", () -> Engine.residentBytes() > whole / 4);
        String reply = Engine.complete(QUESTION, 4);
        System.out.printf("%s: %d MiB, then \"%s\"%n", name, left >> 20, reply);
        if (reply.isEmpty() || !reply.equals(expected)) {
            throw new AssertionError("the reply is empty or has changed");
        }
    }

    private static void await(String what, BooleanSupplier done) throws InterruptedException {
        for (int tries = 0; !done.getAsBoolean(); tries++) {
            if (tries == 6000) {
                throw new AssertionError(what + " did not happen");
            }
            Thread.sleep(10);
        }
    }
}
