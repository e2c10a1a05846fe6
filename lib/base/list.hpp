#pragma once

namespace rpdk {

template <class T>
class List;

/// An object's place in a List. It leaves the list when it is destroyed.
template <class T>
class ListNode {
public:
    explicit ListNode(T* owner) noexcept : owner_{owner} {}
    ListNode(const ListNode&) = delete;
    ListNode& operator=(const ListNode&) = delete;
    ~ListNode() { unlink(); }

    [[nodiscard]] bool linked() const noexcept { return next_ != this; }

    void unlink() noexcept {
        previous_->next_ = next_;
        next_->previous_ = previous_;
        previous_ = next_ = this;
    }

private:
    friend class List<T>;

    ListNode* previous_ = this;
    ListNode* next_ = this;
    T* owner_;
};

/// A first-in, first-out list that allocates nothing.
template <class T>
class List {
public:
    [[nodiscard]] bool empty() const noexcept { return !head_.linked(); }
    [[nodiscard]] T& front() const noexcept { return *head_.next_->owner_; }

    /// A node that is already in a list keeps its place.
    void push_back(ListNode<T>& node) noexcept {
        if (node.linked()) { return; }
        node.previous_ = head_.previous_;
        node.next_ = &head_;
        head_.previous_->next_ = &node;
        head_.previous_ = &node;
    }

    void take_all_of(List& other) noexcept {
        while (!other.empty()) {
            ListNode<T>& node = *other.head_.next_;
            node.unlink();
            push_back(node);
        }
    }

    T& pop_front() noexcept {
        T& first = front();
        head_.next_->unlink();
        return first;
    }

private:
    ListNode<T> head_{nullptr};
};

}  // namespace rpdk
