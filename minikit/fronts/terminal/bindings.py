"""The keys that differ from readline's, which prompt_toolkit provides."""

from typing import TYPE_CHECKING

from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyBindings,
    KeyBindingsBase,
    KeyPressEvent,
    merge_key_bindings,
)
from prompt_toolkit.keys import Keys
from prompt_toolkit.search import accept_search

if TYPE_CHECKING:
    from minikit.fronts.terminal.editor import Editor

XTERM_SHIFT_ENTER = "\x1b[27;2;13~"  # prompt_toolkit takes it for Enter
KITTY_SHIFT_ENTER = ("escape", *"[13;2u")
# After an Esc that came with one of these, it is Alt that was pressed.
ALT_KEYS = (*"bfdy[", Keys.Enter, Keys.Backspace, Keys.Left, Keys.Right)


def key_bindings(editor: "Editor") -> KeyBindingsBase:
    groups = [_typing(editor), _menu(editor), _control(editor)]  # a later one comes first
    usual = ConditionalKeyBindings(merge_key_bindings(groups), ~is_searching)
    return merge_key_bindings([usual, _searching(editor)])


def _searching(editor: "Editor") -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=is_searching)
    def send_match(event: KeyPressEvent) -> None:
        sought = event.current_buffer.text.lower()
        accept_search()
        if sought and sought in editor.buffer.text.lower():
            editor.send()

    return keys


def _typing(editor: "Editor") -> KeyBindings:
    keys, buffer, menu = KeyBindings(), editor.buffer, editor.menu

    @keys.add("<any>", save_before=lambda event: not event.is_repeat)
    def insert(event: KeyPressEvent) -> None:
        if event.data.isprintable():
            buffer.insert_text(event.data)
            editor.offer()

    @keys.add("backspace")
    def rub_out(event: KeyPressEvent) -> None:
        buffer.delete_before_cursor()
        editor.offer()

    @keys.add(Keys.BracketedPaste)
    def paste(event: KeyPressEvent) -> None:
        editor.paste(event.data)

    @keys.add("escape", "enter")
    @keys.add(*KITTY_SHIFT_ENTER)
    def new_line(event: KeyPressEvent) -> None:
        buffer.insert_text("\n")

    @keys.add("c-j")
    def line_feed(event: KeyPressEvent) -> None:
        if editor.is_asking:
            editor.send()
        else:
            buffer.insert_text("\n")

    @keys.add("enter")
    def enter(event: KeyPressEvent) -> None:
        following = event.key_processor.input_queue
        if event.data == XTERM_SHIFT_ENTER:
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text and any(key.data.isprintable() for key in following):
            # Nobody types this fast: it is a paste, from a terminal that does not mark them.
            buffer.insert_text("\n")
            editor.is_pasted = True
        elif menu.takes_enter:
            is_path = menu.word.startswith("@")
            editor.complete()
            if not is_path:
                editor.send()
        else:
            editor.send()

    return keys


def _menu(editor: "Editor") -> KeyBindings:
    keys, menu = KeyBindings(), editor.menu
    is_open = Condition(lambda: bool(menu.offers))

    @keys.add("tab")
    def tab(event: KeyPressEvent) -> None:
        if menu.offers:
            editor.complete()
        elif editor.is_pasted:
            editor.buffer.insert_text("\t")
        else:
            editor.offer(is_asked=True)
            if len(menu.offers) == 1:
                editor.complete()

    @keys.add("down", filter=is_open)
    @keys.add("c-n", filter=is_open)
    def down(event: KeyPressEvent) -> None:
        menu.move(1)

    @keys.add("up", filter=is_open)
    @keys.add("c-p", filter=is_open)
    def up(event: KeyPressEvent) -> None:
        menu.move(-1)

    return keys


def _control(editor: "Editor") -> KeyBindings:
    keys = KeyBindings()

    @Condition
    def is_escape_itself() -> bool:
        following = get_app().key_processor.input_queue
        return not following or not (editor.is_idle or following[0].key in ALT_KEYS)

    # Eager, or it would wait for the next key and take that for Alt's.
    @keys.add("escape", eager=is_escape_itself, filter=is_escape_itself)
    def escape(event: KeyPressEvent) -> None:
        if editor.menu.offers:
            editor.menu.close()
        elif editor.is_asking or editor.display.is_working:
            editor.console.stop_work()

    @keys.add("c-c")
    def interrupt(event: KeyPressEvent) -> None:
        is_at_work = editor.is_asking or editor.display.is_working
        if is_at_work or not (editor.is_idle or editor.buffer.text):  # such as a slow start
            editor.console.interrupt()
        else:
            editor.clear()

    @keys.add("c-d", filter=Condition(lambda: not editor.buffer.text))
    def leave(event: KeyPressEvent) -> None:
        editor.end_input()

    @keys.add("c-z")
    def suspend(event: KeyPressEvent) -> None:
        event.app.suspend_to_background()

    @keys.add("s-tab")
    def cycle_mode(event: KeyPressEvent) -> None:
        editor.on_cycle_mode()

    return keys
