package quota

import "context"

// Message identifies a message. IDs rise with time, and may have gaps.
type Message struct {
	Conversation string
	ID           int64
}

// UnreadCounts is the state of an inbox after a call.
type UnreadCounts struct {
	Total int64
	// ByMessage has the count of each given message's conversation.
	ByMessage []int64
}

// Conversation is a conversation with unread messages.
type Conversation struct {
	// Latest has the highest ID posted. Pass it to [Client.MarkRead] to mark what Unread counts.
	Latest Message
	Unread int64
}

// PostMessages records that 1 to 1,000 messages have arrived.
func (c Client) PostMessages(ctx context.Context, inbox string, messages ...Message) (UnreadCounts, error) {
	return c.updateInbox(ctx, "UNREAD.POST", inbox, messages)
}

// MarkRead records that each conversation has been read up to the given message.
func (c Client) MarkRead(ctx context.Context, inbox string, messages ...Message) (UnreadCounts, error) {
	return c.updateInbox(ctx, "UNREAD.READ", inbox, messages)
}

// RemoveMessages records that messages were deleted, whether or not they have been posted yet.
func (c Client) RemoveMessages(ctx context.Context, inbox string, messages ...Message) (UnreadCounts, error) {
	return c.updateInbox(ctx, "UNREAD.REMOVE", inbox, messages)
}

// DropConversations deletes conversations with their read positions, and returns the total.
func (c Client) DropConversations(ctx context.Context, inbox string, conversations ...string) (int64, error) {
	args := []any{"UNREAD.DROP", inbox}
	for _, conversation := range conversations {
		args = append(args, conversation)
	}
	return parseInteger(c.send(ctx, idempotentWrite, args...))
}

// ListUnread returns the conversations with unread messages, sorted by name.
func (c Client) ListUnread(ctx context.Context, inbox string) ([]Conversation, error) {
	reply, err := c.send(ctx, read, "UNREAD.LIST", inbox)
	if err != nil {
		return nil, err
	}
	rows, _ := reply.([]any)
	conversations := make([]Conversation, len(rows))
	for index, row := range rows {
		fields, _ := row.([]any)
		if len(fields) < 3 {
			return nil, newReplyError(row)
		}
		name, _ := fields[0].(string)
		values, err := parseIntegers(fields[1:3], nil)
		if err != nil {
			return nil, err
		}
		conversations[index] = Conversation{Latest: Message{name, values[1]}, Unread: values[0]}
	}
	return conversations, nil
}

func (c Client) updateInbox(ctx context.Context, command, inbox string, messages []Message) (UnreadCounts, error) {
	args := []any{command, inbox}
	for _, message := range messages {
		args = append(args, message.Conversation, message.ID)
	}
	reply, err := parseIntegers(c.send(ctx, idempotentWrite, args...))
	if err != nil {
		return UnreadCounts{}, err
	}
	return UnreadCounts{Total: reply[0], ByMessage: reply[1:]}, nil
}
