def letters(task, anchors, text):
    return len(set(text)) / 10 + len(anchors)
